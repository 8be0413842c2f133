"""Options that say how data is read."""

from pathlib import Path

from pydantic import Field

from hushtune.options.base import Options

MAX_PIXELS = 150_000_000
FROM_DATA = "from-data"


class DataOptions(Options):
    classes: Path | None = Field(
        None,
        description="A file of class names, one a line, which also names integer labels. "
        f"Or {FROM_DATA}, to publish the data's own class names even if they look like ids, measurements or free text.",
    )
    unit: str | None = Field(
        None,
        description="The column whose value is the privacy unit, such as a patient id. Default: one image.",
    )
    skip_bad: bool = Field(False, description="Go on without unreadable images and rows.")
    path_column: str | None = Field(None, description="The manifest's column of file names or image ids.")
    label_column: str | None = Field(None, description="The manifest's column of labels.")
    split_column: str | None = Field(None, description="The manifest's column that says train, val or test.")
    image_folder: Path | None = Field(
        None, description="The folder or zip where a manifest's paths start. Default: beside the manifest."
    )
    class_depth: int = Field(1, ge=1, description="How many levels of nested folders make up a class name.")
    max_pixels: int = Field(MAX_PIXELS, ge=1, description="The limit on one image's pixels.")
    max_rows: int = Field(2_000_000, ge=1, description="The limit on images, manifest rows and zip entries.")
    max_classes: int = Field(25_000, ge=1, description="The limit on classes.")
    max_archive_gb: float = Field(
        200.0, gt=0, description="The limit on the unpacked size of a zip, .npz, IDX or Parquet file."
    )

    @property
    def class_file(self) -> Path | None:
        """``classes``, unless it is the word from-data, before which a TOML file puts its own folder."""
        is_word = self.classes is not None and self.classes.name == FROM_DATA and not self.classes.is_file()
        return None if is_word else self.classes
