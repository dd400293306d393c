from .backends.detectron2 import export_checkpoint as export_checkpoint
from .pipeline import export_run as export_run
from .rebuilding import rebuild as rebuild
from .repository.versions import activate as activate
from .repository.versions import remove as remove
from .request import check_request as check_request
