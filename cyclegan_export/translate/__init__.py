"""Folder to folder: the decode-run-encode pipeline and its stamps."""

FORMATS = ("png", "jpg", "webp", "tiff", "same")
