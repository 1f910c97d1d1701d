"""Model-written openings from which a model writes its own calibration and validation texts.

They are ordered so that any run of a few covers several kinds of text.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prompt:
    """The start of a document, or with `chat`, a user's message."""

    text: str
    chat: bool = False


CALIBRATION = (
    Prompt("The history of the city begins with a small fishing settlement, which"),
    Prompt('import os\nimport sys\n\n\ndef find_duplicates(root):\n    """'),
    Prompt("Explain how vaccines train the immune system, step by step.", chat=True),
    Prompt("Theorem. Every bounded sequence of real numbers has a convergent subsequence.\n\nProof."),
    Prompt("Career\n\nAfter leaving university in 1987, she joined"),
    Prompt("Die Geschichte der Eisenbahn in Europa begann im frühen 19. Jahrhundert, als"),
    Prompt("Write a function that merges two sorted lists, and explain its complexity.", chat=True),
    Prompt('The rain had not stopped for three days when the stranger knocked. "'),
    Prompt("The album was released in March 2004 and received mixed reviews from critics, who"),
    Prompt("#include <stdio.h>\n#include <stdlib.h>\n\ntypedef struct node {"),
    Prompt(
        "A train travels 180 km in 2.5 hours. How long does it need for 432 km? Show your work.", chat=True
    ),
    Prompt("Abstract\n\nWe report measurements of"),
    Prompt("中国古代的四大发明对世界文明产生了深远的影响。首先，"),
    Prompt("Shares fell sharply on Tuesday after the central bank said"),
    Prompt("I have a job interview tomorrow and I am nervous. What should I do tonight?", chat=True),
    Prompt("The battle began at dawn on 14 September, when the second division"),
    Prompt("La cocina de la región se caracteriza por el uso de"),
    Prompt("export async function fetchUsers(page) {\n  const response = await"),
    Prompt("Compare renting and buying a home, in a table, then give your advice.", chat=True),
    Prompt("The species is found in the forests of southern Asia, where it feeds on"),
    Prompt("Problem: Solve 3x^2 - 11x + 6 = 0 and check both roots.\n\nSolution:"),
    Prompt("Dans les années qui suivirent la guerre, le gouvernement décida de"),
    Prompt("Write a short story about a lighthouse keeper who finds a map.", chat=True),
    Prompt("Section 4. Termination. Either party may terminate this Agreement"),
    Prompt("In the final game of the season, the team"),
    Prompt('{\n  "name": "inventory-service",\n  "version": "2.3.1",\n'),
    Prompt("Translate into French, then into Italian: We will meet at the station at nine.", chat=True),
    Prompt("Русская литература девятнадцатого века известна тем, что"),
    Prompt("Plot\n\nThe film opens in a small town, where"),
    Prompt("-- Monthly revenue by customer\nSELECT"),
    Prompt("What caused the fall of the Roman Republic?", chat=True),
    Prompt("Honestly, I was not expecting much when I bought this, but"),
)

VALIDATION = (
    Prompt("The river rises in the northern highlands and flows for"),
    Prompt("class LRUCache:\n    def __init__(self, capacity):\n"),
    Prompt("Why is the sky blue during the day and red at sunset?", chat=True),
    Prompt("To find the area under the curve y = x^3 between 0 and 2, we first"),
    Prompt("He was born into a family of merchants, and at the age of twelve"),
    Prompt("Plan a three-day trip to Lisbon on a small budget.", chat=True),
    Prompt("Il Rinascimento italiano fu un periodo di"),
    Prompt("Nobody on the ship knew what was in the last crate until"),
)
