#!/bin/sh
set -e
cd "$(dirname "$0")"

# Build the engine where it will run. The ONNX file sets the precision, so add no --fp16.
trtexec --onnx=ab.fp16.onnx --saveEngine=ab.fp16.plan \
  --stronglyTyped --noTF32 --skipInference \
  --minShapes=input:1x1x1x3 \
  --optShapes=input:8x256x256x3 \
  --maxShapes=input:8x512x512x3

# Run the probe. Compare the output.*.raw that this writes with ab.fp16.probe-output.raw.
trtexec --loadEngine=ab.fp16.plan \
  --shapes=input:1x256x256x3 \
  --loadInputs=input:ab.fp16.probe-input.raw --dumpRawBindingsToFile
