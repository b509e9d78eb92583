"""Write tiny inputs for one project into the current folder. It runs in the project's Python."""

import itertools
import json
import pickle
import random
import string
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch

END = "<end>"
SENTENCES = [line.strip() for text in topics.values() for line in text.splitlines()]
SENTENCES = [line for line in SENTENCES if len(line) > 50][:200]


def tokenizer():
    from tokenizers import ByteLevelBPETokenizer

    made = ByteLevelBPETokenizer()
    made.train_from_iterator(SENTENCES, vocab_size=384, special_tokens=[END], show_progress=False)
    Path("model").mkdir()
    made.save("model/tokenizer.json")


def trl(width=128, layers=2):
    import transformers

    tokenizer()
    transformers.PreTrainedTokenizerFast(
        tokenizer_file="model/tokenizer.json", eos_token=END, pad_token=END
    ).save_pretrained("model")
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=384, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("\n".join(json.dumps({"text": s}) for s in SENTENCES))


def write_rows(rows):
    Path("data").mkdir(exist_ok=True)
    for name, part in (("train", rows[:48]), ("test", rows[48:56])):
        Path(f"data/{name}.jsonl").write_text("\n".join(map(json.dumps, part)))


def sft():
    trl()
    write_rows([{"text": line} for line in SENTENCES])


def large_sft():
    trl(512, 40)
    write_rows([{"text": line[:40]} for line in SENTENCES])


def dpo():
    trl()
    write_rows([{"prompt": s[:20], "chosen": s[20:], "rejected": s[:20:-1]} for s in SENTENCES])


def grpo():
    trl()
    write_rows([{"prompt": line[:20]} for line in SENTENCES])


def llamafactory():
    trl()
    write_rows([{"instruction": s[:20], "input": "", "output": s[20:]} for s in SENTENCES])
    files = {name: {"file_name": f"{name}.jsonl"} for name in ("train", "test")}
    Path("data/dataset_info.json").write_text(json.dumps(files))


def sentences():
    import transformers

    trl()
    Path("model/generation_config.json").unlink()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=384, num_attention_heads=2, **sizes, **dropout)
    transformers.BertModel(config, add_pooling_layer=True).save_pretrained("model")
    pairs = itertools.pairwise(SENTENCES)
    write_rows([{"first": a, "second": b, "score": len(a) % 2 / 2} for a, b in pairs])


def whisper():
    import transformers

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        vocab_size=32,
        d_model=32,
        max_source_positions=4,
        max_target_positions=16,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()},
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained("model")


def write_images(folder, count):
    from PIL import Image

    Path(folder).mkdir(parents=True)
    for index in range(count):
        Image.new("RGB", (16, 16), tuple(random.randbytes(3))).save(f"{folder}/{index}.png")


def stable_diffusion(channels=32, layers=1):
    import diffusers
    import transformers

    write_images("data", 24)
    write_images("instances", 24)
    rows = ({"file_name": f"{index}.png", "text": "a colour"} for index in range(24))
    Path("data/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    words = {word: n for n, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text = transformers.CLIPTextConfig(vocab_size=len(words), num_attention_heads=2, **sizes)
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,), sample_size=16),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(words, [], model_max_length=16),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            layers_per_block=layers,
            block_out_channels=(channels, channels),
            cross_attention_dim=32,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained("model")


def large_stable_diffusion():
    stable_diffusion(256, 4)


def timm():
    for split in ("train", "validation"):
        for label in "ab":
            write_images(f"data/{split}/{label}", 12)


def nanogpt():
    Path("data/text").mkdir(parents=True)
    text = "".join(SENTENCES).encode("ascii", "ignore")
    for name in ("train", "val"):
        torch.tensor(list(text)).numpy().astype("uint16").tofile(f"data/text/{name}.bin")
    Path("data/text/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 128}))


def diffusers():
    from diffusers import UNet2DModel

    write_images("data", 32)
    UNet2DModel(
        sample_size=16,
        layers_per_block=1,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    ).save_config("model")


def litgpt():
    from litgpt import GPT, Config
    from litgpt.utils import save_config

    tokenizer()
    settings = {"eos_token": END, "tokenizer_class": "GPT2Tokenizer"}
    Path("model/tokenizer_config.json").write_text(json.dumps(settings))
    config = Config(name="tiny", block_size=256, vocab_size=384, n_layer=2, n_head=2, n_embd=128)
    save_config(config, Path("model"))
    torch.save(GPT(config).state_dict(), "model/lit_model.pth")
    rows = [{"instruction": line[:20], "output": line[20:]} for line in SENTENCES]
    Path("data.json").write_text(json.dumps(rows))


def chemprop():
    chains = ["".join(random.choices("CCCNO", k=random.randint(3, 12))) for _ in range(300)]
    rows = (f"{chain},{chain.count('O') - chain.count('N')}" for chain in chains)
    Path("data.csv").write_text("\n".join(["smiles,y", *rows]))


def yoyodyne():
    words = ["".join(random.choices(string.ascii_lowercase[:8], k=5)) for _ in range(128)]
    Path("data.tsv").write_text("".join(f"{word}\t{word}s\n" for word in words))


if __name__ == "__main__":
    random.seed(0)
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
