"""The model and the corpus that a run starts from: new, pretrained, or loaded from the run's own checkpoint."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import torch

from minigpt.checkpoint.hub import Location
from minigpt.checkpoint.load import load
from minigpt.checkpoint.native import CONFIG
from minigpt.checkpoint.tokenizer_files import read_tokenizer
from minigpt.config import Config, Shape
from minigpt.data import passkey_task
from minigpt.data.chat import Completion
from minigpt.data.conversations import ChatCorpus
from minigpt.data.corpus import Corpus, prepare
from minigpt.data.sources import TOKEN_FILE, Source
from minigpt.data.token_files import read_token_files
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import InputError, require
from minigpt.model import Model
from minigpt.system.files import read_json
from minigpt.training.optim import start_as_identity
from minigpt.training.ownership import METRICS, files_that_are_not_data, own_files
from minigpt.training.recipe import NEW_TOKENIZERS, Recipe, read_settings

log = logging.getLogger(__name__)


def new_model_and_corpus(shape: Shape, recipe: Recipe) -> tuple[Model, Corpus]:
    if recipe.init:
        own_attention = shape.attention if shape.has_own_attention else None
        model, tokenizer = load(recipe.init, revision=recipe.revision, attention=own_attention)
        corpus = corpus_for(recipe, model, tokenizer)
        if isinstance(corpus, ChatCorpus):  # a base model's own end token may not be the one that it now learns
            ends = dict.fromkeys((*model.config.eos_token_ids, *corpus.answer_ends))
            model.config = replace(model.config, eos_token_ids=tuple(ends))
        return model, corpus

    corpus = corpus_for(recipe)
    end_of_text = corpus.tokenizer.end_of_text
    eos_token_ids: tuple[int, ...] = () if end_of_text is None else (end_of_text,)
    if isinstance(corpus, ChatCorpus):
        eos_token_ids = tuple(dict.fromkeys(eos_token_ids + corpus.answer_ends))
    config = Config(**asdict(shape), vocab_size=corpus.tokenizer.vocab_size, eos_token_ids=eos_token_ids)
    torch.manual_seed(recipe.seed)
    model = Model(config)
    if recipe.zero_init:
        start_as_identity(model)
    return model, corpus


def with_whole_conversations(recipe: Recipe, corpus: Corpus, context: int) -> Recipe:
    """Unless `seq_len` is given, raise it so that no conversation is cut off before the model's context ends."""
    if recipe.seq_len or not isinstance(corpus, ChatCorpus):
        return recipe
    longest = int(corpus.lengths.max())
    if longest <= recipe.tokens_per_sequence(context):
        return recipe
    return replace(recipe, seq_len=min(longest, context))


def saved_model_and_corpus(folder: Path, recipe: Recipe) -> tuple[Model, Corpus]:
    model, tokenizer = load(folder)
    try:
        corpus = corpus_for(recipe, model, tokenizer)
    except InputError:
        # The run's alphabet came from its data, so a character that is not in it means that the data has changed.
        if recipe.tokenizer == "char" and not recipe.init:
            _check_same_data(folder, corpus_for(recipe))
        raise
    _check_same_data(folder, corpus)
    return model, corpus


def _check_same_data(folder: Path, corpus: Corpus) -> None:
    _, _, saved_fingerprint = read_settings(folder)
    require(
        corpus.fingerprint == saved_fingerprint,
        f"The data or tokenizer differs from that of the run in {folder}; resume with the same --data, unchanged.",
    )


def without_own_files(recipe: Recipe, folder: Path) -> Recipe:
    """If a data folder is also this run's or another's, name its text files, so that the run's are not read."""
    data = _without_run_files(recipe.data, recipe, folder)
    return replace(recipe, data=data, val_data=_without_run_files(recipe.val_data, recipe, folder))


def _without_run_files(names: Sequence[str], recipe: Recipe, folder: Path) -> tuple[str, ...]:
    data: list[str] = []
    for name in names:
        path = Path(name).expanduser()
        is_folder = name not in ("shakespeare", passkey_task.NAME) and path.is_dir()
        is_run_folder = is_folder and (path.resolve() == folder.resolve() or METRICS in own_files(path))
        if not is_run_folder:
            data.append(name)
            continue
        if own_files(path):
            log.info("The training run's own files in %s are left out of the data.", path)
        source = _source([name], recipe, leave_out=files_that_are_not_data(path))
        files = [str(file) for file in source.files]
        data += files
    return tuple(data)


def _source(names: Sequence[str], recipe: Recipe, leave_out: Sequence[Path] = ()) -> Source:
    return Source(
        names, encoding=recipe.encoding, text_field=recipe.text_field, plain_text=recipe.plain_text, leave_out=leave_out
    )


def corpus_for(recipe: Recipe, model: Model | None = None, tokenizer: Tokenizer | None = None) -> Corpus:
    """The recipe's data as token ids. An existing model comes with its tokenizer; otherwise the recipe names one."""
    if tokenizer is None and recipe.tokenizer not in NEW_TOKENIZERS:
        tokenizer = _tokenizer_of(recipe.tokenizer)
    if passkey_task.NAME in recipe.data:
        is_only_data = len(recipe.data) == 1 and not recipe.val_data
        tokenizer_fits = tokenizer is None or passkey_task.knows_only_this_task(tokenizer)
        require(
            is_only_data and tokenizer_fits,
            "The passkey task has its own alphabet; give it as the only --data, and train a new model on it.",
        )
        return passkey_task.PasskeyTask()

    source = _source(recipe.data, recipe)
    held_out = _source(recipe.val_data, recipe) if recipe.val_data else None
    held_out_files = held_out.files if held_out else []
    _leave_out(held_out_files, source)
    is_token_file = [path.suffix.lower() == TOKEN_FILE for path in source.files + held_out_files]
    if any(is_token_file):
        require(source.files and all(is_token_file), "The data mixes .bin files with text; give only one kind.")
        if tokenizer is None:
            raise InputError(
                "A .bin file does not say which tokenizer wrote it; name that, as in --tokenizer openai-community/gpt2."
            )
        corpus = read_token_files(source.files, held_out_files, tokenizer)
    elif source.holds_conversations():
        corpus = _chat_corpus(source, held_out, tokenizer, recipe)
    else:
        eos_token_ids = model.config.eos_token_ids if model else ()
        end_of_text = eos_token_ids[0] if eos_token_ids else None
        choice = tokenizer or recipe.tokenizer
        corpus = prepare(source, choice, held_out=held_out, vocab_size=recipe.vocab_size, end_of_text=end_of_text)
    if model and corpus.tokenizer.vocab_size > model.config.vocab_size:
        _check_every_token_has_a_row(corpus, model.config.vocab_size)
    return corpus


def _tokenizer_of(model: str) -> Tokenizer:
    """Another model's tokenizer, without its weights or the sampling settings that suit them."""
    location = Location(model)
    location.fetch_tokenizer()
    config = location.folder / CONFIG
    model_type = read_json(config).get("model_type") if config.exists() else None
    return replace(read_tokenizer(location.folder, model_type), sampling={})


def _leave_out(held_out_files: Sequence[Path], source: Source) -> None:
    """A folder or a pattern in --data often takes in the validation files too."""
    held_out = {path.resolve() for path in held_out_files}
    kept = [path for path in source.files if path.resolve() not in held_out]
    if kept != source.files:
        require(kept, "Every file of --data is in --val-data too; give each its own files.")
        log.info("The files of --val-data are left out of --data.")
        source.files = kept


def _chat_corpus(source: Source, held_out: Source | None, tokenizer: Tokenizer | None, recipe: Recipe) -> ChatCorpus:
    require(
        isinstance(next(source.conversations()), Completion) or (tokenizer and tokenizer.chat_template is not None),
        "Records of messages need a model with a chat template; name one, such as "
        "HuggingFaceTB/SmolLM2-135M-Instruct, with --init to fine-tune it or with --tokenizer to train a new model.",
    )
    if tokenizer is None and recipe.tokenizer == "char":
        texts = chain(_texts(source), _texts(held_out) if held_out else ())
        tokenizer = Tokenizer.of_characters(chain.from_iterable(texts))
    elif tokenizer is None:
        tokenizer = Tokenizer.train_bpe(_texts(source), recipe.vocab_size)
    return ChatCorpus(source.conversations(), tokenizer, held_out.conversations() if held_out else None)


def _texts(source: Source) -> Iterator[str]:
    return (message["content"] for each in source.conversations() for message in each.messages)


def _check_every_token_has_a_row(corpus: Corpus, rows: int) -> None:
    """A tokenizer may have more tokens than the embedding, as Gemma 3's has. That matters only if one occurs."""
    held_out = corpus.validation_examples.ids if isinstance(corpus, ChatCorpus) else corpus.validation
    highest = max(int(ids.max(initial=0)) for ids in (corpus.train, held_out))
    require(
        highest < rows,
        f"The data holds the token {corpus.tokenizer.backend.id_to_token(highest)!r}, which is not among the "
        f"{rows:,} tokens of the model's embedding; remove it from the data.",
    )


def require_same_settings(folder: Path, shape: Shape, recipe: Recipe) -> None:
    """Refuse to resume with settings that the checkpoint does not fit, and report any other setting that changed."""
    old_shape, old_recipe, _ = read_settings(folder)
    old_settings = _fixed_settings(old_shape, old_recipe)
    for name, value in _fixed_settings(shape, recipe).items():
        old_value = old_settings[name]
        require(
            value == old_value,
            f"The run in {folder} has {name} {old_value}, not {value}; remove that flag, or start a new run.",
        )
    for name, value in asdict(recipe).items():
        old_value = getattr(old_recipe, name)
        if name not in ("data", "val_data") and value != old_value:
            log.warning("For the rest of the run, %s changes from %s to %s.", name, old_value, value)


def _fixed_settings(shape: Shape, recipe: Recipe) -> dict[str, object]:
    """The settings that cannot change during a run."""
    config = Config(**asdict(shape), vocab_size=recipe.vocab_size)
    return {name: getattr(recipe, name) for name in ("init", "revision", "tokenizer", "optimizer")} | asdict(config)
