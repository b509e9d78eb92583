"""Training scripts for two libraries that ship none. Neither knows of this package."""

import sys

import datasets
import torch
import transformers


def settings(arguments):
    return {
        "output_dir": "out",
        "use_cpu": not torch.cuda.is_available(),
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "max_steps": 6,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "report_to": "none",
    }, next(iter(arguments), None)


def sentences(*arguments):
    import sentence_transformers as st

    model, data = st.SentenceTransformer("../model"), datasets.load_dataset("../data")
    fields, checkpoint = settings(arguments)
    trainer = st.SentenceTransformerTrainer(
        model,
        st.SentenceTransformerTrainingArguments(**fields),
        data["train"],
        data["test"],
        st.sentence_transformer.losses.CosineSimilarityLoss(model),
    )
    trainer.train(checkpoint)
    if trainer.is_world_process_zero():
        model.save_pretrained("out")


def whisper(*arguments):
    torch.manual_seed(0)
    rows = [
        {"input_features": torch.randn(80, 8), "labels": torch.randint(3, 8, (4,))}
        for _ in range(48)
    ]
    fields, checkpoint = settings(arguments)
    trainer = transformers.Seq2SeqTrainer(
        transformers.WhisperForConditionalGeneration.from_pretrained("../model"),
        transformers.Seq2SeqTrainingArguments(
            **fields, predict_with_generate=True, generation_max_length=6
        ),
        train_dataset=rows,
        eval_dataset=rows[:8],
        compute_metrics=lambda found: {"rows": len(found.predictions)},
    )
    trainer.model_accepts_loss_kwargs = False  # Whisper takes num_items_in_batch, and ignores it
    trainer.train(checkpoint)
    trainer.save_model()


def length_reward(completions, **_):
    return [float(len(set(text))) for text in completions]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
