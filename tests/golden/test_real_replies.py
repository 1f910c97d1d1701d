"""`evaluate` on open-ended chats with a real model, whose replies never match the expected ones."""

import pytest
from support.chats import chat

import ggufsmith

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written. The thresholds of the verdicts were chosen on other prompts, those of benchmarks/greedy.py.
REQUESTS = [
    "Write a short email to my landlord about a broken heater.",
    "What should I cook tonight with rice and eggs?",
    "How do I get better at running?",
    "Why is the sky blue?",
    "Suggest a name for a bakery, and say why.",
    "Write a Python function that reverses a string.",
    "What is the difference between a virus and a bacterium?",
    "I can't focus at work. Any advice?",
    "Tell me a story about a lighthouse.",
    "Plan a weekend in Lisbon.",
    "How does a bicycle stay upright?",
    "Thank my colleague for her help, in two sentences.",
    "What caused the French Revolution?",
    "Should I learn the piano or the guitar?",
    "How do I remove a coffee stain?",
    "Describe a forest in winter.",
    "What is a database index?",
    "Give me a tip for a job interview.",
    "Why do cats purr?",
    "Apologise to a friend for missing her birthday.",
    "What makes a good teacher?",
    "How can I save money on groceries?",
    "Summarise the plot of Hamlet.",
    "Is it safe to swim after eating?",
    "Write a slogan for a reusable bottle.",
    "How do vaccines work?",
    "What should I pack for a day hike?",
    "Rewrite this politely: send me the report now.",
    "What is inflation?",
    "How do I keep a basil plant alive?",
]


@pytest.mark.full
def test_q8_0_q4_0_and_a_ruined_file_are_told_apart(tmp_path):
    chats = [chat(request, "Here is what I would say.") for request in REQUESTS]

    def evaluated(name, **types):
        file = ggufsmith.quantize_model(MODEL, tmp_path / name, calibration="none", validate=False, **types)
        found = ggufsmith.evaluate_replies(file, chats, reference=MODEL)
        print(name, *str(found).split("\n\n")[:2], sep="\n")
        return found

    eight = evaluated("eight.gguf", preset="Q8_0")
    four = evaluated("four.gguf", preset="Q4_0")
    ruined = evaluated("ruined.gguf", preset="Q1_0")
    assert eight.conclusion.startswith("Nothing got worse beyond chance")
    assert four.conclusion.startswith("This file is worse than the original, beyond chance")
    assert ruined.conclusion.startswith("This file is worse than the original, beyond chance")
    assert eight.worse < four.worse < ruined.worse
    assert eight.likelihood_shift > four.likelihood_shift > ruined.likelihood_shift
    assert eight.shared_tokens > four.shared_tokens >= ruined.shared_tokens
    order = ["worse", "different", "better"]
    verdicts = [reply.verdict for reply in four.changed]
    assert verdicts == sorted(verdicts, key=order.index)
