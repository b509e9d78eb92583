"""The private names of transformers that `RTXTrainer` overrides or sets."""

from lightning_rtx._compat import Private

_TRAINER = "transformers.Trainer"

count_items = Private("_get_num_items_in_batch", _TRAINER, since="4.57")
save_model = Private("_save", _TRAINER)
save_checkpoint = Private("_save_checkpoint", _TRAINER)
save_optimizer = Private("_save_optimizer_and_scheduler", _TRAINER)
load_optimizer = Private("_load_optimizer_and_scheduler", _TRAINER)
move_model = Private("_move_model_to_device", _TRAINER)
save_rng = Private("_save_rng_state", _TRAINER)
output_dir = Private("_get_output_dir", _TRAINER)
after_step = Private("_maybe_log_save_evaluate", _TRAINER)
save_scaler = Private("_save_scaler", _TRAINER, since="4.57")
load_scaler = Private("_load_scaler", _TRAINER, since="4.57")
arguments_device = Private("_setup_devices", "transformers.TrainingArguments")
