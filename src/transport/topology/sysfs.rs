//! What sysfs says of a machine's GPUs and RDMA ports. Whatever it does not say is left unknown.

use std::{
    fs,
    path::{Path, PathBuf},
};

const NVIDIA: &str = "0x10de";
/// The PCI class of display and 3D controllers. NVSwitches are NVIDIA's too, but are bridges.
const GPU_CLASS: &str = "0x03";

#[derive(Clone, Debug, Default)]
pub struct Topology {
    /// In the order of their PCI addresses.
    pub nics: Vec<Nic>,
    /// The whole machine's, in the same order, though a container may use only some.
    pub gpus: Vec<PciDevice>,
}

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq)]
pub struct Nic {
    pub device: String,
    pub port: u32,
    pub is_up: bool,
    /// Whether its file is in `/dev/infiniband`. A container's sysfs shows other devices too.
    pub is_granted: bool,
    pub gigabits: Option<u32>,
    /// A software device has none.
    pub pci: Option<PciDevice>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PciDevice {
    pub address: String,
    /// Its host bridge, then each bridge down to it.
    pub bridges: Vec<String>,
    pub numa_node: Option<u32>,
    /// What its PCIe link can carry, at the width that it has come up with.
    pub gigabits: Option<u32>,
}

impl Nic {
    /// As UCX writes it: `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    pub fn is_usable(&self) -> bool {
        self.is_up && self.is_granted
    }
}

impl Topology {
    pub fn of_this_machine() -> Self {
        Self::read(Path::new("/"))
    }

    /// `root` has `sys` and `dev` in it.
    pub fn read(root: &Path) -> Self {
        let is_granted =
            |verbs: &PathBuf| root.join("dev/infiniband").join(name_of(verbs)).exists();
        let granted = entries(root.join("sys/class/infiniband_verbs")).filter(is_granted);
        let granted: Vec<_> = granted.filter_map(|verbs| text(&verbs, "ibdev")).collect();
        let mut nics = Vec::new();
        for device in entries(root.join("sys/class/infiniband")) {
            nics.extend(entries(device.join("ports")).filter_map(|port| {
                Some(Nic {
                    device: name_of(&device),
                    port: name_of(&port).parse().ok()?,
                    is_up: text(&port, "state").is_some_and(|state| state.contains("ACTIVE")),
                    is_granted: granted.contains(&name_of(&device)),
                    gigabits: number(&port, "rate").map(|rate| rate as u32),
                    pci: PciDevice::read(&device.join("device")),
                })
            }));
        }
        nics.sort_by_key(|nic| (nic.pci.as_ref().map(|pci| pci.address.clone()), nic.name()));
        let mut gpus: Vec<_> = gpu_folders(root).filter_map(|gpu| PciDevice::read(&gpu)).collect();
        gpus.sort_by(|one, other| one.address.cmp(&other.address));
        Self { nics, gpus }
    }

    pub fn gpu(&self, address: &str) -> Option<&PciDevice> {
        self.gpus.iter().find(|gpu| gpu.address == address)
    }
}

impl PciDevice {
    /// `link` leads to a folder such as `/sys/devices/pci0000:15/0000:15:01.0/0000:16:00.0`.
    fn read(link: &Path) -> Option<Self> {
        let folder = link.canonicalize().ok()?;
        let names = folder.iter().map(|name| name.to_string_lossy().into_owned());
        // Under Hyper-V, the host bridge comes after folders of the hypervisor's own.
        let mut bridges: Vec<_> =
            names.skip_while(|name| !(name.starts_with("pci") && name.contains(':'))).collect();
        // An idle GPU slows its link down, so the speed is the highest that it can take.
        let link = number(&folder, "max_link_speed").zip(number(&folder, "current_link_width"));
        Some(Self {
            address: bridges.pop()?,
            bridges,
            numa_node: text(&folder, "numa_node").and_then(|node| node.parse().ok()),
            gigabits: link.map(|(speed, lanes)| (speed * lanes) as u32).filter(|rate| *rate > 0),
        })
    }
}

/// Whether the machine has an NVIDIA GPU, even one that this process cannot use.
pub fn shows_gpu() -> bool {
    gpu_folders(Path::new("/")).next().is_some()
}

fn gpu_folders(root: &Path) -> impl Iterator<Item = PathBuf> {
    entries(root.join("sys/bus/pci/devices")).filter(|device| {
        text(device, "vendor").is_some_and(|vendor| vendor == NVIDIA)
            && text(device, "class").is_some_and(|class| class.starts_with(GPU_CLASS))
    })
}

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn text(folder: &Path, name: &str) -> Option<String> {
    Some(fs::read_to_string(folder.join(name)).ok()?.trim().into())
}

/// The first word of a line such as `400 Gb/sec (4X NDR)`.
fn number(folder: &Path, name: &str) -> Option<f64> {
    text(folder, name)?.split(' ').next()?.parse().ok()
}
