from . import datasets as datasets
from .data.reference import Reference as Reference
from .data.study import Study as Study
from .errors import InputError as InputError
