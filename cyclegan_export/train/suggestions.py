"""What to suggest for an unknown setting: the equivalent of a junyanz option, or a similar name."""

from collections.abc import Collection
from difflib import get_close_matches

# Options of pytorch-CycleGAN-and-pix2pix's train.py. docs/junyanz.md has the same mapping.
JUNYANZ_EQUIVALENTS = {
    "lr": "learning_rate",
    "beta1": "betas, as in betas=[0.5,0.999]",
    "n_epochs": "epochs",
    "niter": "epochs",
    "n_epochs_decay": "decay_epochs",
    "niter_decay": "decay_epochs",
    "lambda_a": "cycle_weight, which applies to both domains",
    "lambda_b": "cycle_weight, which applies to both domains",
    "lambda_identity": "identity_weight, set to lambda_identity times cycle_weight",
    "ngf": "width",
    "ndf": "discriminator_width",
    "netg": "generator, with blocks or levels",
    "netd": "discriminator_halvings",
    "n_layers_d": "discriminator_halvings",
    "input_nc": "channels_a",
    "output_nc": "channels_b",
    "no_flip": "flip=false",
    "init_type": "init",
    "init_gain": "init=normal, whose standard deviation is 0.02",
    "preprocess": "load_size and keep_aspect",
    "resize_or_crop": "load_size and keep_aspect",
    "loadsize": "load_size",
    "finesize": "crop_size",
    "max_dataset_size": "include and exclude",
    "dataroot": "the DATA argument",
    "direction": "--a and --b",
    "name": "--name",
    "checkpoints_dir": "--runs",
    "gpu_ids": "--device",
    "epoch": "--from to start from saved generators, and epochs for the length of the run",
    "load_iter": "--from",
    "continue_train": "no option: the same command resumes the run",
    "epoch_count": "no option: the same command resumes the run",
    "verbose": "--dry-run",
}
JUNYANZ_FIXED_OPTIONS = (
    *("model", "dataset_mode", "phase", "gan_mode", "norm", "no_dropout", "lr_policy", "lr_decay_iters"),
    *("serial_batches", "num_threads", "suffix", "save_latest_freq", "save_epoch_freq", "save_by_iter"),
    *("update_html_freq", "print_freq", "no_html", "use_wandb", "wandb_project_name"),
)


def suggest_setting(key: str, setting_names: Collection[str]) -> str:
    """Return a sentence that says what to use instead of the unknown setting `key`."""
    name = key.lstrip("-").replace("-", "_").lower()
    if name in JUNYANZ_EQUIVALENTS:
        return f"For this option of junyanz's train.py, use {JUNYANZ_EQUIVALENTS[name]}."
    if name in JUNYANZ_FIXED_OPTIONS or name.startswith("display_"):
        return "This option of junyanz's train.py is not configurable in cgx. See docs/junyanz.md."
    if matches := get_close_matches(name, setting_names, n=1):
        return f"The nearest is {matches[0]!r}."
    return f"The settings are {', '.join(setting_names)}."
