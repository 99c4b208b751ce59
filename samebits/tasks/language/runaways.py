"""Counts the answers in which a chat model falls into a loop. Its KL on fixed text does not show that."""

from collections.abc import Sequence

from samebits.data.chat import DATE, Variables
from samebits.data.repetition import loops
from samebits.errors import InputError
from samebits.layers.dequantized import dequantized
from samebits.models.base import LanguageModel
from samebits.models.text_settings import TextSettings
from samebits.tasks.language import own_text

QUESTIONS = (
    "Why is the sky blue?",
    "Write a short poem about the sea.",
    "How do I boil an egg?",
    "What is 17 times 6?",
    "Name five animals that live in Africa.",
    "Write a Python function that reverses a string.",
    "Explain inflation to a child.",
    "Draft a message to my landlord about a leaking tap.",
    "Who was Marie Curie?",
    "What should I see in Rome in two days?",
    "Tell me a story about a lost dog.",
    "What is the difference between a virus and a bacterium?",
    "Translate 'good morning, my friend' into French.",
    "Give me some tips for a job interview.",
    "A train goes 120 km in two hours. How fast is it?",
    "Hello! What can you do?",
)
_NEW_TOKENS = 160


def prompts(model: LanguageModel, variables: Variables) -> list[list[int]]:
    """`QUESTIONS` in the chat template. There are none if the model has no template, or too few positions."""
    settings = TextSettings.of(model)
    if not settings.has_tokenizer or model.plays_music:
        return []
    codec, variables = settings.codec, {DATE: "2025-01-01", **variables}
    try:
        texts = [codec.chat.prompt([{"role": "user", "content": text}], variables) for text in QUESTIONS]
    except InputError:
        return []
    rows = list(map(codec.encode, texts))
    return rows if max(map(len, rows)) + _NEW_TOKENS <= model.max_positions else []


def count(model: LanguageModel, rows: Sequence[list[int]]) -> int:
    """How many of the greedy answers to these prompts loop."""
    settings = TextSettings.of(model)
    answers = own_text.greedy_answers(dequantized(model), rows, _NEW_TOKENS, settings.ends)
    return sum(map(loops, settings.codec.tokenizer.decode_batch(answers)))
