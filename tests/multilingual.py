"""A random multilingual Whisper with a window of 2 s, and what transformers computes with it."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from samebits.data import read_audio
from tests.whispers import write_wav

NAMES = ["endoftext", "startoftranscript", "en", "de", "tr", "translate", "transcribe", "notimestamps"]
ID = {name: 256 + number for number, name in enumerate(NAMES)}
TIMED_NAMES = [*NAMES[:-1], "startofprev", "nospeech", "notimestamps"]
TIMES = [f"<|{step / 50:.2f}|>" for step in range(101)]


def byte_tokenizer(timed=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: id for id, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in (TIMED_NAMES if timed else NAMES)])
    tokenizer.add_tokens(TIMES * timed)
    return tokenizer


def upstream_whisper(timed=False, positions=24, **generation):
    tokenizer = byte_tokenizer(timed)
    torch.manual_seed(0)
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], ID["endoftext"])
    ids["decoder_start_token_id"] = ID["startoftranscript"]
    sizes = {
        f"{side}_{key}": x
        for side in ("encoder", "decoder")
        for key, x in (("layers", 1), ("ffn_dim", 32), ("attention_heads", 2))
    }
    config = transformers.WhisperConfig(
        vocab_size=tokenizer.get_vocab_size(), d_model=32, max_source_positions=100,
        max_target_positions=positions,
        init_std=0.3, begin_suppress_tokens=None, **sizes, **ids,
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        no_timestamps_token_id=tokenizer.token_to_id("<|notimestamps|>"),
        lang_to_id={f"<|{name}|>": ID[name] for name in ("en", "de", "tr")},
        task_to_id={name: ID[name] for name in ("translate", "transcribe")},
        **ids,
        **generation,
    )
    return model


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer(model.config.vocab_size > 256 + len(NAMES)).save(str(folder / "tokenizer.json"))
    return folder


def sweep(path):
    time = np.arange(24_000) / 16_000
    return write_wav(path, 0.3 * np.sin(2 * np.pi * (300 + 700 * time) * time))


def upstream_features(path):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    return extractor(read_audio(path), sampling_rate=16_000, return_tensors="pt").input_features


def upstream_loss(model, path, text, language="en", task="transcribe"):
    prefix = [ID[name] for name in ("startoftranscript", language, task, "notimestamps")]
    ids = torch.tensor([[*prefix, *byte_tokenizer().encode(f" {text}").ids, ID["endoftext"]]])
    logits = model(input_features=upstream_features(path), decoder_input_ids=ids[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits[0, 3:], ids[0, 4:])
