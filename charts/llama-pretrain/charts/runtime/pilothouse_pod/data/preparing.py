"""From the user's files to prepared data. Only files that no earlier stage has tokenised in this form are tokenised."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pilothouse_pod.data import chat, held_out, lineage, packing, parts, raw, reuse
from pilothouse_pod.data.digests import digest_of
from pilothouse_pod.data.files import Source
from pilothouse_pod.data.job import Job
from pilothouse_pod.data.parts import Part
from pilothouse_pod.data.records import from_line
from pilothouse_pod.engines.stage_commands import data_folder, padding
from pilothouse_pod.records import jsonform, prepared
from pilothouse_pod.records.data_order import DataOrder
from pilothouse_pod.records.formatting import counted
from pilothouse_pod.records.log_lines import say
from pilothouse_pod.records.prepared import DataCounts, FileList, HeldOut, Prepared, PreparedFile, PreparedPiece
from pilothouse_pod.spec.run import STREAM

Pieces = Mapping[str, Sequence[PreparedPiece]]


class Preparation:
    """`sources` have their digests. `saved` is the order in the checkpoint that the run goes on from.

    `trained_on` is the data of that checkpoint and of earlier phases, with the newest first.
    """

    def __init__(
        self,
        job: Job,
        sources: Sequence[Source],
        tokenizer: Any,
        separator: int | None,
        saved: DataOrder | None,
        trained_on: Sequence[Prepared] = (),
    ) -> None:
        run = self._run = job.run
        self._sources, self._tokenizer, self._separator = sources, tokenizer, separator
        self._digests = {file.digest for source in sources for file in source.files}
        self._for_megatron = bool(run.data.raw) and run.data.order != STREAM
        self._pods = job.pods
        self._form = self._form_of()
        self._earlier = reuse.all_sharing_files(run, self._digests, self._form)
        same_kind = [each for each in trained_on if each.form and each.is_chat == bool(run.data.chat)]
        same_kind = [] if self._for_megatron else same_kind
        sharing = [found for each in same_kind if (found := reuse.sharing_files(Path(each.folder), self._digests))]
        before = [each.made for each in sharing]
        if run.data.raw and lineage.is_descendant(run):
            before += same_kind  # a new source may have copies of documents that were held out
            self._take_over(sharing)
        self._held_out = self._choose_held_out(next(iter(before), None))
        self._repacked_after: DataOrder | None = None
        goes_on = saved and run.data.chat and saved.prepared in (each.folder for each in before)
        self.job = replace(job, folder=self._folder(saved if goes_on else None))

    def _take_over(self, sharing: Sequence[reuse.Earlier]) -> None:
        """The text that an earlier phase has tokenised, in any folder, and though special tokens were added since."""
        own = self._form
        for each in sharing:
            form = own
            if each.made.form != own:
                form = self._form_of_text(Path(each.made.folder, prepared.TOKENIZER).read_text(encoding="utf-8"))
            if each.made.form in (form, digest_of(form)):
                self._earlier.insert(0, each)
                if each.made.form != own:
                    self._form = digest_of(own)  # so that no other run takes those tokens for this tokenizer's

    def _form_of_text(self, tokenizer: str) -> str:
        return digest_of(tokenizer, raw.VERSION, self._run.data.text_field, self._separator)

    def _form_of(self) -> str:
        run, tokenizer = self._run, self._tokenizer
        if run.data.raw:
            return self._form_of_text(tokenizer.backend_tokenizer.to_str())
        template = tokenizer.chat_template, tokenizer.special_tokens_map
        version = f"pairs {chat.VERSION}" if run.task == "dpo" else chat.VERSION
        return digest_of(tokenizer.backend_tokenizer.to_str(), version, template, run.sequence_length, padding(run))

    def _choose_held_out(self, before: Prepared | None) -> HeldOut:
        """A run keeps its choice, or it would validate on what it has trained on."""
        share = 0.0 if self._for_megatron else self._run.data.held_out
        if before:
            if before.held_out.share != share:
                who = "the programme" if self._run.phase.parent else "the run"
                say(f"warning: {who} began with {before.held_out.share:g} of its data held out, and keeps that share")
            return before.held_out
        alike = (each.made.held_out for each in self._earlier if each.made.held_out.share == share)
        return next(alike, None) or held_out.choose(self._run, self._sources, share)

    def _folder(self, saved: DataOrder | None) -> Path:
        """Chat that a run has begun to read is packed again if it changes, with what is unread apart from the rest."""
        run, versions = self._run, Path(data_folder(self._run))
        files = [[(source.below(file), file.digest) for file in source.files] for source in self._sources]
        cuts = [part.pieces[0].start for part in self._parts_of(self._sources)] if self._for_megatron else None
        held = repr(self._held_out) + "".join(f" {draw}" for draw in self._held_out.of_sources)
        name = digest_of(self._form, held, files, cuts, run.seed if run.data.chat else None)[:16]
        if not saved or Path(saved.prepared).name == name:
            return versions / name
        if saved.prepared.startswith(str(versions / name)):
            return Path(saved.prepared)
        self._repacked_after = saved
        return versions / f"{name}-{digest_of(Path(saved.prepared).name, saved.positions)[:8]}"

    def _parts_of(self, sources: Sequence[Source]) -> list[Part]:
        if self._for_megatron:
            return parts.parts_for_megatron(sources, self._pods)
        return parts.parts_of(sources, smallest=chat.SMALLEST_PART_BYTES if self._run.data.chat else 0)

    def make(self) -> Prepared | None:
        """Pod 0 gets what the stage has made, with all of it written but its own record. The others get None."""
        job, earlier = self.job, [each for each in self._earlier if each.made.held_out == self._held_out]
        known = reuse.known_pieces(earlier, self._sources, job.folder, whole_parts=self._for_megatron)
        new = [replace(each, files=tuple(f for f in each.files if f.digest not in known)) for each in self._sources]
        todo = self._parts_of(new)
        kept = ""
        if known:  # another stage that writes this folder may know of other files, so names follow the content
            todo = [part._replace(name=f"{part.name}-{_digest_of_part(part)}") for part in todo]
            kept = f", of which {len(known):,} had been tokenised before"
        say(f"stage data writes {job.folder}, from {counted(len(self._digests), 'file')}{kept}")
        job.folder.mkdir(parents=True, exist_ok=True)
        if self._separator is None:
            made = parts.make(job, todo, chat.PartWriter(self._tokenizer, self._held_out))
        else:
            made = raw.tokenise(job, todo, self._tokenizer, self._separator, self._held_out)
        if job.index:
            return None
        pieces = {**known, **_by_file(todo, made)}
        files = tuple(
            PreparedFile(path=file.path, digest=file.digest, source=n, pieces=tuple(pieces[file.digest]))
            for n, source in enumerate(self._sources)
            for file in source.files
        )
        job.write(prepared.TOKENIZER, self._tokenizer.backend_tokenizer.to_str().encode())
        job.write(prepared.FILES, jsonform.dump(FileList(files=files)))
        done = Prepared(
            format=prepared.FORMAT,
            folder=str(job.folder),
            sources=tuple(source.name for source in self._sources),
            weights=tuple(source.weight for source in self._sources if source.weight),
            form=self._form,
            held_out=self._held_out,
        )
        return self._with_packs(done, files) if self._separator is None else self._with_parts(done, files)

    def _with_parts(self, done: Prepared, files: Sequence[PreparedFile]) -> Prepared:
        totals: dict[tuple[int, str], DataCounts] = {}
        documents = {}
        for file in files:
            for piece in file.pieces:
                name = piece.counts.name
                total = totals.setdefault((file.source, name), DataCounts(name=name, source=file.source))
                for key in ("records", "tokens", "held_records", "held_tokens"):
                    setattr(total, key, getattr(total, key) + getattr(piece.counts, key))
                total.add_losses(piece.counts)
                documents[name] = piece.training.part_documents
        return replace(
            done,
            parts=tuple(totals.values()),
            whole_parts=all(total.records == documents[total.name] for total in totals.values()),
            separator=self._tokenizer.convert_ids_to_tokens(self._separator),
            separator_id=self._separator,
        )

    def _with_packs(self, done: Prepared, files: Sequence[PreparedFile]) -> Prepared:
        read = packing.examples_read(self._repacked_after, self._digests) if self._repacked_after else set()
        splits, read_packs = packing.pack(self.job, files, read)
        for piece in (piece for file in files for piece in file.pieces):
            splits[0].add_losses(piece.counts)
        return replace(done, parts=tuple(splits), read_packs=read_packs, pairs=self._run.task == "dpo")


def _digest_of_part(part: Part) -> str:
    return digest_of([(piece.file.digest, piece.start, piece.end) for piece in part.pieces])[:8]


def _by_file(todo: Sequence[Part], made: Pieces) -> Pieces:
    """By digest. Their records and notes get the numbers that they have in the whole file."""
    found: dict[str, list[PreparedPiece]] = {}
    lines: dict[str, int] = {}
    for part in todo:
        for piece, done in zip(part.pieces, made[part.name], strict=True):
            digest = piece.file.digest
            before = lines.get(digest, 0)
            training, held = (replace(extent, lines_before=before) for extent in (done.training, done.held_out))
            counts = replace(done.counts, notes=tuple(from_line(note, before) for note in done.counts.notes))
            found.setdefault(digest, []).append(replace(done, counts=counts, training=training, held_out=held))
            lines[digest] = before + done.lines
    return found
