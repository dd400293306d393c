from .calibration import calibrate_run as calibrate_run
from .finetuning import finetune as finetune
from .job import gather_settings as gather_settings
from .job import plan as plan
from .recipe import make_recipe as make_recipe
from .sources import read_sources as read_sources
from .studies import METHODS as METHODS
from .studies import Study as Study
