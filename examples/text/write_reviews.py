"""Writes made-up film reviews to reviews.csv, in the working folder."""

import csv
import itertools
from pathlib import Path

SUBJECTS = ("The plot", "The acting", "This film", "The ending", "The score", "Her new comedy")
VERDICTS = {
    "positive": ("a delight", "gripping", "warm, funny and wise", "never dull", "superb"),
    "negative": ("a mess", "tedious", "loud, long and empty", "not much fun", "dreadful"),
}
ENDINGS = (".", " from start to finish.", ", I think.", " this time.")

with Path("reviews.csv").open("w", newline="", encoding="utf-8") as file:
    table = csv.writer(file)
    table.writerow(["text", "label"])
    for label, verdicts in VERDICTS.items():
        for subject, verdict, ending in itertools.product(SUBJECTS, verdicts, ENDINGS):
            table.writerow([f"{subject} is {verdict}{ending}", label])
