import subprocess
import sys


def test_commands_can_keep_jax_off_the_gpus_before_it_is_imported():
    code = "import sys, grpojax.cli.runs, grpojax.cli.training; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
