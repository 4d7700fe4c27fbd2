"""Reading what the probe stored."""

import json

from pilothouse.artifacts.runfolder import RunFolder
from pilothouse.clients.storage import StorageError
from pilothouse_pod.formats import jsonform
from pilothouse_pod.formats.artifact_format import FILES_FOLDER, StartId
from pilothouse_pod.formats.survey import FORMAT, SURVEY_FILE, Survey

MAX_BYTES = 64 * 2**20


def read_survey(folder: RunFolder, first_pod: StartId) -> Survey | None:
    """None if there is none. One that cannot be read adds to the folder's warnings."""
    if not (entry := folder.files(first_pod).get(f"{FILES_FOLDER}/{SURVEY_FILE}")):
        return None
    try:
        if entry.size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        survey = jsonform.load(Survey, json.loads(folder.storage.read(entry.path)))
        if survey.format > FORMAT:
            raise ValueError(f"it has format {survey.format}; upgrade Pilothouse")
        figures = (value for trial in survey.trials for value in trial.figures.values())
        if not all(type(value) in (int, float) and 0 < value < 1e15 for value in figures):
            raise ValueError("one of its figures is no speed")
        return survey
    except (StorageError, ValueError, RecursionError) as error:
        folder.warnings.append(f"{folder.storage.url(entry.path)} is left out: {error}")
        return None
