"""Reading the images that an agent, an environment or a tool has put in a chat's messages."""

from functools import partial
from typing import Any

from hpo.agents.chat_log import Message
from hpo.agents.episode import Episode
from hpo.background import in_daemon_thread
from hpo.data.image_cells import CellReader
from hpo.data.message_parts import images_in, refuse_video_and_audio, with_images
from hpo.errors import ConfigError, DataError
from hpo.families.vision import VISION_KEY
from hpo.images.picture import Picture
from hpo.images.token_ids import by_key


async def read_images(episode: Episode, messages: list[Message]) -> None:
    """Replace each message that names images by one that holds their `Picture`s, and tell the episode of those."""
    for place, message in enumerate(messages):
        if isinstance(content := message.get("content"), list):
            for part in content:
                refuse_video_and_audio(part)
            if not all(isinstance(image, Picture) for image in images_in([message])):
                # Not on the episode's own thread, where a client of the endpoint may be waiting for this.
                (messages[place],) = await in_daemon_thread(partial(with_images, [message], partial(_picture, episode)))
            episode.trajectory.images |= by_key(images_in([messages[place]]))


def _picture(episode: Episode, part: dict[str, Any]) -> Picture:
    assert episode.renderer is not None
    if isinstance(part.get("image"), Picture):
        return part["image"]
    if (images := episode.renderer.images) is None:
        raise ConfigError(f"{episode.prompt.place}: an observation has an image. For that, set {VISION_KEY}=true.")
    try:
        return images.reader.picture(CellReader(episode.renderer.fetches_image_urls).source(part))
    except DataError as error:  # This fails the one episode, where an error in the data would stop the run.
        raise ValueError(f"In an observation, {error}") from None
