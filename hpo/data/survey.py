"""A dry run's look at the first rows of the data, for images, video and audio."""

from contextlib import closing, suppress
from itertools import islice

from hpo.config.schema import Config
from hpo.config.sources import source_kind
from hpo.data.image_cells import ImageSource
from hpo.data.image_reader import ImageReader
from hpo.data.layouts import columns_of, records_of
from hpo.data.message_parts import UnsupportedMedia, images_in
from hpo.data.readers import records_with_folders
from hpo.errors import DataError
from hpo.plan.images import ImageUse, local_vision

_ROWS = 16  # Of each source.


def survey_images(config: Config) -> ImageUse | None:
    """Return what those rows show, or None if they have no image. Video and audio raise, and nothing is downloaded."""
    data = config.data
    if data.custom_cls.path:  # Its files may hold anything, and a dry run runs none of the user's code.
        return None
    rows: list[list[ImageSource]] = []
    for source in (each for each in data.train_files + data.val_files if source_kind(each) != "hub"):
        with closing(records_with_folders(source, (), columns_of(data))) as records:
            try:
                for folder, record in islice(records, _ROWS):
                    rows.append(images_in(records_of(record, data, folder)[0].fields[data.prompt_key]))
            except UnsupportedMedia:
                raise
            except DataError:  # The plan says that it has not checked the rows.
                continue
    if not any(rows):
        return None
    most_tokens = None
    if (vision := local_vision(config)) and not data.fetch_image_urls:
        with suppress(DataError):
            most_tokens = max(sum(ImageReader(vision, data).outline(each).tokens for each in row) for row in rows)
    return ImageUse(len(rows), max(map(len, rows)), most_tokens)
