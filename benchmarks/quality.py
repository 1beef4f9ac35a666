"""What each of Noria's formats does to SmolLM2-1.7B's predictions, beside bitsandbytes' NF4."""

from pathlib import Path

from benchmarks import models
from benchmarks.formats import compressed, size_of
from benchmarks.report import table

WINDOWS, TOKENS = 8, 512


def main(work: Path, rounds: int) -> None:
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import noria

    source = models.smol_folder()
    folders = {t: compressed(work, source, "smol", t) for t in ("lossless", "8bit", "4bit")}
    ids = torch.tensor(AutoTokenizer.from_pretrained(source)(models.prose()).input_ids)
    windows = ids.unfold(0, TOKENS, (len(ids) - TOKENS) // (WINDOWS - 1))

    def predict(model: torch.nn.Module) -> torch.Tensor:
        with torch.no_grad():
            logits = [model(window[None], use_cache=False).logits[0, :-1] for window in windows]
        return torch.cat(logits).log_softmax(-1)

    def perplexity(predicted: torch.Tensor) -> float:
        return predicted.gather(1, windows[:, 1:].reshape(-1, 1)).mean().neg().exp().item()

    def row(name: str, nbytes: int, predicted: torch.Tensor) -> list[str]:
        divergence = (exact.exp() * (exact - predicted)).sum(1).mean()
        same = (exact.argmax(1) == predicted.argmax(1)).float().mean()
        return [
            name, f"{nbytes / size_of(source):.1%}", f"{perplexity(predicted):.3f}",
            f"{perplexity(predicted) / perplexity(exact) - 1:+.2%}",
            f"{divergence:.4f}", f"{same:.1%}",
        ]  # fmt: skip

    plain = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    exact = predict(plain)
    rows = [row("bf16", size_of(source), exact)]
    for target, folder in folders.items():
        model = noria.load(folder, memory="4GiB", dtype="float32", device="cpu")
        if target == "lossless":
            pairs = ((w, plain.get_parameter(name)) for name, w in model.named_parameters())
            print(f"The lossless weights are identical: {all(torch.equal(*p) for p in pairs)}.\n")
        else:
            rows.append(row(target, size_of(folder), predict(model)))
        noria.close(model)

    nbytes = size_of(source)
    for module in plain.model.layers.modules():  # as transformers does it: not the head or table
        if isinstance(module, torch.nn.Linear):
            codes, state = quantize_4bit(module.weight, quant_type="nf4", blocksize=64)
            module.weight.copy_(dequantize_4bit(codes, state))
            nbytes += codes.nbytes + state.absmax.nbytes - 2 * module.weight.numel()
    rows.append(row("bitsandbytes NF4", nbytes, predict(plain)))
    table(["", "Size", "Perplexity", "Change", "KL divergence", "Same top token"], rows)
