import sys

from tests.private_flower import ROOT

# As Flower loads an app. Opacus installs a package of its own called `examples`.
sys.path += [str(ROOT / "examples" / app) for app in ("numpy_client", "secure_private")]
