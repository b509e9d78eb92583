"""Write tiny inputs for one project into the current folder. It runs in the project's Python."""

import json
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


def trl():
    import transformers

    tokenizer()
    transformers.PreTrainedTokenizerFast(
        tokenizer_file="model/tokenizer.json", eos_token=END, pad_token=END
    ).save_pretrained("model")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=384, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("\n".join(json.dumps({"text": s}) for s in SENTENCES))


def diffusers():
    from diffusers import UNet2DModel
    from PIL import Image

    Path("data").mkdir()
    for index in range(32):
        Image.new("RGB", (16, 16), tuple(random.randbytes(3))).save(f"data/{index}.png")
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
