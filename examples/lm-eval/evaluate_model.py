"""Runs lm-eval on a streamed model, with a small task from the file beside this one.

pip install lm-eval
python evaluate_model.py HuggingFaceTB/SmolLM2-1.7B-Instruct 1GiB
"""

import json
import sys
from pathlib import Path

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM

import noria


def questions(**_):
    lines = Path(__file__).with_name("questions.jsonl").read_text().splitlines()
    return {"test": datasets.Dataset.from_list([json.loads(line) for line in lines])}


TASK = {
    "task": "common_knowledge",
    "custom_dataset": questions,
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "options",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def evaluate(model, tokenizer):
    # A batch costs the disk no more than a row does, so make it large.
    wrapped = HFLM(pretrained=model, tokenizer=tokenizer, batch_size=32)
    return lm_eval.simple_evaluate(wrapped, tasks=[dict(TASK)], bootstrap_iters=0)


if __name__ == "__main__":
    streamed = noria.load(sys.argv[1], memory=sys.argv[2])
    print(evaluate(streamed, streamed.tokenizer)["results"])
