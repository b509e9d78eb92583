"""A LoRA script as people write them. It does not know of this package."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers
from accelerate import Accelerator

how, out = sys.argv[1], Path(sys.argv[2])
accelerator = Accelerator(mixed_precision="bf16")
device, loading = accelerator.device, {}
torch.manual_seed(0)
if how != "moved":
    loading["device_map"] = {"": accelerator.local_process_index}
if how in ("4bit", "8bit"):
    flags = {f"load_in_{how}": True, "bnb_4bit_compute_dtype": torch.bfloat16}
    loading["quantization_config"] = transformers.BitsAndBytesConfig(**flags)
model = transformers.AutoModelForCausalLM.from_pretrained("base", **loading)
if how == "moved":
    model.to(device)  # before anything is frozen
if "quantization_config" in loading:
    model = peft.prepare_model_for_kbit_training(model)
model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
encoder = transformers.AutoModel.from_pretrained("base").to(device, torch.bfloat16)

optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
model, optimizer = accelerator.prepare(model, optimizer)
generator, losses = torch.Generator().manual_seed(accelerator.process_index), []
for _ in range(3):
    tokens = torch.randint(64, (1, 4), generator=generator).to(model.device)
    with torch.no_grad():
        hint = encoder(tokens).last_hidden_state.float().mean()
    loss = model(tokens, labels=tokens).loss * hint.exp()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

if accelerator.is_main_process:
    model = accelerator.unwrap_model(model).eval()
    model.save_pretrained(out / "adapter")
    text = model.generate(input_ids=tokens, max_new_tokens=3, do_sample=False).tolist()
    model.merge_and_unload().save_pretrained(out / "merged")
    found = {"losses": losses, "text": text, "peak": torch.cuda.max_memory_allocated()}
    (out / "found.json").write_text(json.dumps(found))
accelerator.end_training()
