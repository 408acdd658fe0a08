"""Each operator's gradients, under the signatures of ndnn.grad. Each is derived by hand, and needs no `result`."""

from .activation import *
from .attention import *
from .block import *
from .conv import *
from .fc import *
from .lines import *
from .norm import *
from .pool import *
from .resize import *
