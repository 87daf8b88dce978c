"""Tell the topic of a quotation, with LoRA on MiniLM. The texts are Debian's `fortunes`."""

from pathlib import Path

import numpy as np
import peft
import transformers

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ("computers", "politics", "science", "men-women")
ROWS = 500  # of each topic


def load(data_dir):
    folder = Path(data_dir or "/usr/share/games/fortunes")
    rng = np.random.default_rng(0)
    files = [(folder / topic).read_text(encoding="utf-8").split("\n%\n") for topic in TOPICS]
    texts = [file[row] for file in files for row in rng.permutation(len(file))[:ROWS]]
    options = {"padding": "max_length", "truncation": True, "max_length": 24}
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = tokenizer(texts, return_tensors="np", **options)
    labels, test = np.arange(len(texts)) // ROWS, np.arange(len(texts)) % 5 == 0
    return tuple(({k: v[rows] for k, v in tokens.items()}, labels[rows]) for rows in (~test, test))


def build(input_shape, num_classes):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        PRETRAINED, num_labels=num_classes
    )
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    return peft.get_peft_model(model, adapters)
