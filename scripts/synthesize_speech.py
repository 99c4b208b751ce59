"""Makes the demo's synthetic recordings from the sentences in their manifests.

pip install piper-tts av huggingface_hub
python scripts/synthesize_speech.py
"""

import functools
import json
from pathlib import Path

import av
import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice

FOLDER = Path(__file__).parents[1] / "samebits" / "synthetic_speech"


@functools.cache
def voice(name: str) -> PiperVoice:
    locale, speaker, quality = name.split("-")
    stem = f"en/{locale}/{speaker}/{quality}/{name}.onnx"
    return PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", file) for file in (stem, f"{stem}.json"))
    )


def write_opus(path: Path, samples: np.ndarray, rate: int) -> None:
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libopus", rate=16_000, layout="mono")
        stream.bit_rate = 24_000
        container.mux(stream.encode(frame) + stream.encode(None))


def main() -> None:
    for manifest in sorted(FOLDER.glob("*.jsonl")):
        for row in map(json.loads, manifest.read_text().splitlines()):
            sentences = list(voice(row["voice"]).synthesize(row["text"]))
            rate = sentences[0].sample_rate
            samples = np.concatenate([np.pad(s.audio_float_array, (0, rate // 4)) for s in sentences])
            write_opus(FOLDER / row["audio"], 0.5 * samples.astype(np.float32), rate)


if __name__ == "__main__":
    main()
