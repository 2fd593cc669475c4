"""Tiny random checkpoints, saved by the reference packages."""

import json
import re

import torch
import transformers
from chronos.chronos2 import Chronos2CoreConfig, Chronos2Model
from chronos.chronos_bolt import ChronosBoltModelForForecasting
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer, SentencePieceUnigramTokenizer, processors

CORPUS = [
    "A charming film, with a cast that clearly enjoyed making it.",
    "Dull.",
    "",
    "My card was charged twice on 14 March. How do I get the second $38.20 back?",
    "The parcel arrived late, the box was crushed, and nobody answered the phone.",
    "not bad at all, though the last half hour drags",
    "Shares rose 3% after the central bank left interest rates unchanged on Thursday.",
    "WHY does the app log me out EVERY time I update it?!",
    "Works as described. Would buy again :)",
    "The committee will publish its findings once both laboratories have repeated the test; "
    "until then, the older guidance stays in force, and clinics should keep their records.",
    "Das Essen war kalt, aber der Kellner war freundlich.",
    "送餐很快，味道也不错。",  # noqa: RUF001
    "They trailed by two goals at half time and still won, which says more about the visitors' "
    "defence than about any plan. I wanted to love it. I left tired, cold and a little bored, "
    "and yet on the train home I kept thinking about that one perfect pass.",
]
LABELS = ["bad", "so-so", "good"]
LEVELS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def scramble(model):
    """Fresh weights have unit gains and zero biases, which would hide a mix-up."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weights in model.parameters():
            weights.add_(torch.randn_like(weights) * 0.15)
    return model.eval()


def save_tokenizer(family, folder, corpus):
    """BERT's and RoBERTa's as vocabulary files, and XLM-R's as tokenizer.json."""
    if family == "xlm-roberta":
        pieces = SentencePieceUnigramTokenizer()
        pieces.train_from_iterator(corpus, 200, False, ROBERTA_TOKENS, unk_token="<unk>")
        vocabulary = [(token, -1.0) for token in sorted(pieces.get_vocab(), key=pieces.token_to_id)]
        transformers.XLMRobertaTokenizer(vocab=vocabulary).save_pretrained(folder)
    elif family == "deberta-v2":
        pieces = SentencePieceUnigramTokenizer()
        pieces.train_from_iterator(corpus, 200, False, BERT_TOKENS, unk_token="[UNK]")
        vocabulary = [(token, -1.0) for token in sorted(pieces.get_vocab(), key=pieces.token_to_id)]
        transformers.DebertaV2Tokenizer(vocab=vocabulary).save_pretrained(folder)
    elif family == "roberta":
        pairs = ByteLevelBPETokenizer()
        pairs.train_from_iterator(corpus, 350, 1, False, ROBERTA_TOKENS)
        pairs.save_model(str(folder))
    elif family == "modernbert":
        pairs = ByteLevelBPETokenizer()
        pairs.train_from_iterator(corpus, 350, 1, False, BERT_TOKENS)
        pairs.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        pairs.save(str(folder / "tokenizer.json"))
    else:  # by hand, since WordPiece's trainer breaks ties at random
        text = " ".join(corpus).lower()
        letters = sorted(set(text) - {" "})
        words = sorted(set(re.findall("[a-z]{2,}", text)))
        special = [*ROBERTA_TOKENS, "[UNK]"] if family == "mpnet" else BERT_TOKENS
        pieces = [*special, *letters, *(f"##{each}" for each in letters), *words]
        (folder / "vocab.txt").write_text("\n".join(pieces) + "\n", "utf-8")


def save_text_model(
    folder, family, head=transformers.AutoModelForSequenceClassification, corpus=CORPUS, **changes
):
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    save_tokenizer(family, folder, corpus)
    sizes = {"hidden_dim": 48} if family == "distilbert" else {"intermediate_size": 48}
    if "roberta" in family:
        sizes["type_vocab_size"] = 1
    if family == "deberta-v2":  # as v3's
        sizes |= {"relative_attention": True, "position_buckets": 16, "share_att_key": True}
        sizes |= {"pos_att_type": ["p2c", "c2p"], "norm_rel_ebd": "layer_norm"}
        sizes |= {"position_biased_input": False, "pooler_hidden_size": 32}
    if family == "modernbert":
        sizes |= {"local_attention": 8, "pad_token_id": 0, "cls_token_id": 2, "sep_token_id": 3}
        sizes |= {"bos_token_id": 2, "eos_token_id": 3}
    settings = dict(
        vocab_size=400,
        hidden_size=32,
        num_attention_heads=4,
        num_hidden_layers=2,
        max_position_embeddings=66 if family in ("roberta", "xlm-roberta", "mpnet") else 64,
        id2label=dict(enumerate(LABELS)),
        **sizes,
    )
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    scramble(head.from_config(config)).save_pretrained(folder)
    return folder


def save_vit(folder):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=16, patch_size=8)
    scramble(transformers.ViTForImageClassification(config)).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def save_sentence_model(folder, family="bert", corpus=CORPUS, pooling="mean_tokens", after=()):
    """In the layout of sentence-transformers. `after` names the modules that follow the pooling."""
    save_text_model(folder, family, transformers.AutoModel, corpus)
    kinds = ["Transformer", "Pooling", *after]
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds[1:], 1))]
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for kind, path in zip(kinds, paths, strict=True)
        ],
        "sentence_bert_config.json": {"max_seq_length": 24},
        "1_Pooling/config.json": {f"pooling_mode_{pooling}": True},
        "2_Dense/config.json": {"out_features": 20, "activation_function": "torch.nn.Tanh"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    dense = {"linear.weight": torch.randn(20, 32) / 6, "linear.bias": torch.randn(20)}
    save_file(dense, folder / "2_Dense/model.safetensors")
    return folder


def save_chronos(folder, family, layers=2):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": layers, "num_heads": 4}
    shared = {"context_length": 96, "input_patch_size": 4, "input_patch_stride": 4}
    shared |= {"use_reg_token": True, "quantiles": LEVELS}
    if family == "bolt":
        config = transformers.T5Config(
            **sizes,
            decoder_start_token_id=0,
            relative_attention_num_buckets=8,
            relative_attention_max_distance=16,
            chronos_config=shared | {"prediction_length": 8},
            chronos_pipeline_class="ChronosBoltPipeline",
        )
        model = ChronosBoltModelForForecasting(config)
    else:
        own = {"output_patch_size": 4, "max_output_patches": 2, "use_arcsinh": True}
        config = Chronos2CoreConfig(
            **sizes,
            chronos_config=shared | own | {"quantiles": [0.05, *LEVELS, 0.95]},
            chronos_pipeline_class="Chronos2Pipeline",
        )
        model = Chronos2Model(config)
    scramble(model)
    with torch.no_grad():  # outputs of about unit size, which sinh does not blow up
        for weights in model.output_patch_embedding.parameters():
            weights.mul_(0.4)
    model.save_pretrained(folder)
    return folder
