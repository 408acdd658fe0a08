"""Each operator in plain float64 NumPy, under ndnn's signatures. It shares no code with ndnn.

Arguments are trusted, except that an unknown activation, or windows that do not fit, raise `Refused`.
"""

from . import grad as grad
from .activation import *
from .adamw import *
from .attention import *
from .block import *
from .common import *
from .conv import *
from .fc import *
from .lines import *
from .models import *
from .norm import *
from .pool import *
from .resize import *
from .transformers import *
