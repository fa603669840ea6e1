"""`python tiny_presets.py DIR` writes small KerasHub presets, whose heads do not divide by four."""

import io
import sys

import nbhelpers

nbhelpers.setup("jax", "cpu", extras=["keras_hub"])

import keras  # noqa: E402
import sentencepiece  # noqa: E402
from keras_hub import models  # noqa: E402
from tokenizers import pre_tokenizers  # noqa: E402

keras.utils.set_random_seed(0)
CHAT = ["<|im_start|>", "<|im_end|>"]
GEMMA = ["<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", "<img>", "\n"]


def bytes_and(*special):
    tokens = [*special, "th", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    return {"vocabulary": {token: n for n, token in enumerate(tokens)}, "merges": ["t h"]}


def gemmas_pieces():
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(nbhelpers.load_data("imdb_reviews").x_train[:200]),
        model_writer=proto,
        vocab_size=512,
        model_type="bpe",  # These four are as in the real Gemma.
        remove_extra_whitespaces=False,
        byte_fallback=True,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        user_defined_symbols=GEMMA,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
        **{"bos_piece": "<bos>", "eos_piece": "<eos>"},
    )
    return proto.getvalue()


def write(name, family, tokenizer, **shape):
    backbone = getattr(models, f"{family}Backbone")(
        vocabulary_size=tokenizer.vocabulary_size(), num_layers=2, intermediate_dim=512, **shape
    )
    preprocessor = getattr(models, f"{family}CausalLMPreprocessor")(tokenizer, sequence_length=64)
    lm = getattr(models, f"{family}CausalLM")(backbone=backbone, preprocessor=preprocessor)
    lm.save_to_preset(f"{sys.argv[1]}/{name}")


pieces = gemmas_pieces()
llamas = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"]
llamas += ["<|start_header_id|>", "<|end_header_id|>"]
write(
    "llama",
    "Llama3",
    models.Llama3Tokenizer(**bytes_and(*llamas)),
    **{"num_query_heads": 9, "num_key_value_heads": 3, "hidden_dim": 72},
)
write(
    "qwen",
    "Qwen",
    models.QwenTokenizer(**bytes_and("<|endoftext|>", *CHAT)),
    **{"num_query_heads": 14, "num_key_value_heads": 2, "hidden_dim": 56},
)
gemmas = {"num_query_heads": 8, "num_key_value_heads": 1, "hidden_dim": 64, "head_dim": 8}
write("gemma", "Gemma", models.GemmaTokenizer(pieces), **gemmas)
norms = {"use_post_ffw_norm": True, "use_post_attention_norm": True}  # As the real Gemma 3 has.
write("gemma3", "Gemma3", models.Gemma3Tokenizer(pieces), image_size=None, **gemmas, **norms)
write(
    "qwen3",
    "Qwen3",
    models.Qwen3Tokenizer(**bytes_and("<|endoftext|>", *CHAT, "<think>", "</think>")),
    **{"num_query_heads": 4, "num_key_value_heads": 2, "hidden_dim": 64, "head_dim": 16},
)

words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue", "the", "was"]
reader = models.BertTextClassifierPreprocessor(models.BertTokenizer(words), sequence_length=64)
reader.save_to_preset(f"{sys.argv[1]}/bert")
models.BertBackbone(len(words), 2, 2, 32, 64, dropout=0.0).save_to_preset(f"{sys.argv[1]}/bert")
