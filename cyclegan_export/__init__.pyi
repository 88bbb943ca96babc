# The public names. Type checkers read this file, and so does __init__.py, to import each on first use.
from .api.comparing import compare_backends as compare_backends
from .api.exporting import export_model as export_model
from .api.pictures import LoadedModel as LoadedModel
from .api.pictures import load as load
from .api.training import train_model as train_model
from .errors import CgxError as CgxError
from .errors import CheckError as CheckError
from .errors import DeviceMemoryError as DeviceMemoryError
from .errors import ModelError as ModelError
from .errors import PictureError as PictureError
from .errors import UnavailableError as UnavailableError
from .errors import UsageError as UsageError
from .measure.rows import Findings as Findings
from .prepare.exports import Exported as Exported
from .prepare.find import find_model as find_model
from .prepare.model import Model as Model
from .progress import Progress as Progress
from .train.loop import Outcome as Outcome
from .translate.folder import translate_folder as translate_folder
from .translate.options import Options as Options
from .translate.outcomes import Summary as Summary

__version__: str
