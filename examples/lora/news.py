"""Topics of AG News (Zhang et al., 2015), with LoRA adapters on a pretrained MiniLM."""

import datasets
import peft
import transformers

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


def load(data_dir):
    """`data_dir` may hold train.csv and test.csv of your own, with columns text and label."""
    splits = datasets.load_dataset(data_dir or "fancyzhx/ag_news").shuffle(seed=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)

    def encode(rows):
        options = {"padding": "max_length", "truncation": True, "max_length": 48}
        return dict(tokenizer(rows["text"], return_tensors="np", **options)), rows["label"]

    return encode(splits["train"][:4000]), encode(splits["test"][:1000])


def build(input_shape, num_classes):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        PRETRAINED, num_labels=num_classes
    )
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    return peft.get_peft_model(model, adapters)
