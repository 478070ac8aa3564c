//! Workers, their GPUs, and holding GPUs without a job.

use std::{fmt, num::NonZeroU32};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{JobId, SandboxKind};
use crate::{Name, RequestId, Seconds, Size, Timestamp};

/// What `CUDA_VISIBLE_DEVICES` calls a card: its index, or a MIG slice's UUID.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum DeviceId {
    Index(u32),
    Slice(String),
}

impl DeviceId {
    /// What makes a process see these cards and no others. Without the order, CUDA counts the fastest card first.
    pub fn variables(devices: &[Self]) -> [(String, String); 2] {
        [("CUDA_VISIBLE_DEVICES".into(), Self::list(devices)), ("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into())]
    }

    /// Comma-separated.
    pub fn list(devices: &[Self]) -> String {
        devices.iter().map(Self::to_string).collect::<Vec<_>>().join(",")
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Slice(uuid) => uuid.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gpu {
    pub device_id: DeviceId,
    pub uuid: String,
    pub model: String,
    /// Null when the driver does not say.
    pub memory_total_mib: Option<u64>,
    pub memory_free_mib: Option<u64>,
    pub state: GpuState,
    /// The job that this worker has given it to.
    pub job_id: Option<JobId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum GpuState {
    Free,
    /// By a job of this worker, or of another on the same host.
    InUse,
    /// A process outside the mesh has taken over half of its memory.
    Occupied,
}

/// A machine on which a worker runs jobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Site {
    /// The SSH host; null for the worker's own machine.
    pub host: Option<String>,
    /// The first is for jobs that name none.
    pub sandboxes: Vec<SandboxKind>,
    pub reachable: bool,
    pub gpus: Vec<Gpu>,
    /// Why some of its GPUs may be missing from the list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_warning: Option<String>,
    /// What is broken there. It takes no job that needs any of it, until that works again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paused: Vec<Pause>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pause {
    #[serde(flatten)]
    pub part: MachinePart,
    pub reason: String,
}

/// Something of a machine's that jobs need, and that can break.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", tag = "part", content = "name")]
pub enum MachinePart {
    /// Where jobs' folders go.
    Disk,
    Docker,
    /// For agents' jobs outside Docker.
    Confinement,
    /// For `requirements`.
    Python,
    Mount(Name),
    Profile(Name),
}

impl fmt::Display for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.part {
            MachinePart::Disk => write!(f, "paused"),
            MachinePart::Docker => write!(f, "paused for Docker jobs"),
            MachinePart::Confinement => write!(
                f,
                "paused for agents' jobs, which need bubblewrap and user namespaces, or the worker's --unconfined"
            ),
            MachinePart::Python => write!(f, "paused for jobs with requirements"),
            MachinePart::Mount(name) => write!(f, "paused for jobs with the mount \"{name}\""),
            MachinePart::Profile(name) => write!(f, "paused for jobs with the profile \"{name}\""),
        }?;
        write!(f, ": {}", self.reason)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkerView {
    pub name: Name,
    pub queues: Vec<Name>,
    pub slots: usize,
    pub running: usize,
    /// It finishes its jobs and takes no more.
    pub draining: bool,
    pub sites: Vec<Site>,
    pub mounts: Vec<Name>,
    pub profiles: Vec<Name>,
    pub secrets: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Workers {
    pub workers: Vec<WorkerView>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Gpus {
    pub gpus: Vec<GpuView>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct GpuView {
    pub worker: Name,
    pub host: Option<String>,
    #[serde(flatten)]
    pub gpu: Gpu,
}

/// The body of `POST /v1/gpus/allocate`.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AllocationRequest {
    /// 1 unless set.
    pub count: Option<NonZeroU32>,
    /// How long the cards are held: 1 h unless set.
    pub ttl: Option<Seconds>,
    /// How long to wait for cards: 10 s unless set.
    pub wait: Option<Seconds>,
    pub gpu_memory: Option<Size>,
    pub gpu_model: Option<String>,
    pub queue: Option<Name>,
    pub worker: Option<Name>,
    pub priority: Option<i32>,
    pub request_id: Option<RequestId>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Allocation {
    /// Cancel this job to give the cards back early.
    pub job_id: JobId,
    pub worker: Name,
    /// The SSH host that has the cards; null for the worker's own machine.
    pub host: Option<String>,
    pub device_ids: Vec<DeviceId>,
    /// The variables to start the process with.
    pub cuda_env: std::collections::BTreeMap<String, String>,
    pub expires_at: Timestamp,
}
