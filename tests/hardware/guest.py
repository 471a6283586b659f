"""A virtual machine with two Soft-RoCE devices, rxe0 and rxe1, cabled to each other.

It boots Debian's kernel under QEMU, sees this host's files without changing them, and has no
network beyond that cable. The kernel is downloaded with apt once, and never installed.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from support import needs

INIT = Path(__file__).with_name("guest_init.sh")
KERNEL = "linux-image-amd64"
# The Soft-RoCE driver asks for crc32 only at run time, so no dependency brings it in.
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "overlay", "crc32_generic", "veth", "rdma_rxe"]
ADMIN_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])


def run(command, scratch, timeout):
    """Run `command` in a new guest, in this directory. Gives its exit status and its output."""
    _require_tools()
    image = _image()
    job = scratch / "job"
    job.mkdir()
    script = f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(map(str, command))}"
    (job / "command").write_text(script)
    console = scratch / "console"
    share = "local,security_model=none,mount_tag="
    qemu = [
        *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-smp", "2"),
        # The oldest processor that NumPy accepts: QEMU is slow at wide vectors.
        *("-cpu", "Nehalem"),
        *("-m", "2048", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        *("-kernel", image / "kernel", "-initrd", image / "initrd", "-serial", f"file:{console}"),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"),
        *("-virtfs", f"{share}host,path=/,readonly=on,multidevs=remap"),
        *("-virtfs", f"{share}job,path={str(job).replace(',', ',,')}"),
    ]
    _output(*qemu, timeout=timeout)
    assert (job / "status").exists(), f"the guest stopped early:\n{console.read_text()[-4000:]}"
    return int((job / "status").read_text()), (job / "output").read_text()


def _require_tools():
    if platform.machine() != "x86_64" or not Path("/etc/debian_version").exists():
        needs.missing("the Soft-RoCE guest needs Debian on x86-64")
    for program in ("qemu-system-x86_64", "ip", "rdma", "depmod", "xz"):
        if not shutil.which(program, path=ADMIN_PATH):
            needs.missing(f"{program} is not installed")
    if not list(Path("/usr/lib").glob("*/libibverbs/librxe*")):
        needs.missing("ibverbs-providers is not installed")


def _output(*command, timeout=300, **options):
    environment = {**os.environ, "PATH": ADMIN_PATH}
    options.setdefault("input", b"")
    done = subprocess.run(
        command, capture_output=True, timeout=timeout, env=environment, check=False, **options
    )
    assert done.returncode == 0, f"{command[0]}: {done.stderr.decode(errors='replace')}"
    return done.stdout


def _image():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaccl-tests")
    recipe = hashlib.sha256(INIT.read_bytes() + repr([KERNEL, MODULES]).encode()).hexdigest()
    image = cache / f"guest-{recipe[:12]}"
    if not image.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            _build_image(Path(work)).rename(image)
    return image


def _unpack_packages(work):
    dependencies = _output("apt-cache", "depends", KERNEL).decode()
    kernel = re.search(r"Depends: (linux-image-\S+)", dependencies)
    assert kernel, f"apt does not know {KERNEL}: run apt-get update"
    _output("apt-get", "download", kernel[1], "busybox-static", cwd=work)
    tree = work / "packages"
    for package in work.glob("*.deb"):
        _output("dpkg", "--extract", package, tree)
    for name in ("bin", "lib"):
        if not (tree / name).exists():
            (tree / name).symlink_to(f"usr/{name}")
    return tree


def _modules_in_load_order(tree):
    [version] = [path.name for path in (tree / "lib/modules").iterdir()]
    _output("depmod", "--basedir", tree, version)
    plan = _output("modprobe", "-d", tree, "-S", version, "--show-depends", "--all", *MODULES)
    return list(dict.fromkeys(re.findall(r"^insmod (\S+)", plan.decode(), re.MULTILINE)))


def _build_image(work):
    tree = _unpack_packages(work)
    root, image = work / "root", work / "image"
    for folder in (root / "bin", root / "dev", root / "modules", image):
        folder.mkdir(parents=True)
    busybox = shutil.copy(tree / "bin/busybox", root / "bin")
    Path(shutil.copy(INIT, root / "init")).chmod(0o755)
    for index, module in enumerate(_modules_in_load_order(tree)):
        (root / f"modules/{index:03}.ko").write_bytes(_output("xz", "-dcf", module))
    listing = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    archive = _output(busybox, "cpio", "-o", "-H", "newc", cwd=root, input=listing.encode())
    (image / "initrd").write_bytes(archive)
    shutil.copy(next(tree.glob("boot/vmlinuz-*")), image / "kernel")
    return image
