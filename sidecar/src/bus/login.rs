//! The managed server's address, passwords and certificate, and the configuration made of them.

use std::{
    collections::BTreeMap,
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
};

use anyhow::Context;
use reach_schemas::{MeshName, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};

use super::{
    Broker,
    invitation::{Access, Invitation, pin_of},
};
use crate::{
    host::{self, files},
    secret::Secret,
};

/// The user of the server's own machine.
pub(super) const OWNER: &str = "reach";

pub(super) const CONFIG: &str = "server.conf";
pub(super) const PID_FILE: &str = "server.pid";

/// The certificate, then its key.
const IDENTITY: &str = "identity.pem";

/// Kept across restarts, so that other sidecars reconnect by themselves.
#[derive(Serialize, Deserialize)]
pub struct Login {
    port: u16,
    password: Secret,
    /// Where it listens with TLS, in place of that port on loopback.
    #[serde(default)]
    pub open_at: Option<SocketAddr>,
    /// By name, which is also their user's.
    #[serde(default)]
    pub(super) machines: BTreeMap<String, Machine>,
}

#[derive(Serialize, Deserialize)]
pub struct Machine {
    /// `None` once it is cut off, until its tokens are revoked too.
    pub password: Option<Secret>,
    pub invited: Timestamp,
}

impl Login {
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join("login.json")).ok()?).ok()
    }

    /// Makes the next start choose a new password and certificate.
    pub fn forget(folder: &Path) -> anyhow::Result<()> {
        anyhow::ensure!(
            !files::is_locked(&folder.join("owner.lock")),
            "another `reach up` runs this data folder's NATS: stop it first"
        );
        ["login.json", IDENTITY]
            .map(|name| folder.join(name))
            .iter()
            .filter(|file| file.exists())
            .try_for_each(|file| Ok(fs::remove_file(file)?))
    }

    /// Writes all that the server needs to start in `folder`.
    pub(super) fn configure(folder: &Path, mut open_at: Option<SocketAddr>) -> anyhow::Result<Self> {
        let _lock = Self::lock(folder)?;
        let fresh = || Self { port: 0, password: Secret::generate(""), open_at, machines: BTreeMap::new() };
        let Self { port, password, machines, .. } = Self::read(folder).unwrap_or_else(fresh);
        let is_usable = port != 0 && (open_at.is_some() || TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok());
        if let Some(address) = &mut open_at {
            let bound = TcpListener::bind(*address).and_then(|listener| listener.local_addr());
            *address = bound
                .with_context(|| format!("cannot listen on {address} (choose another address with --nats-listen)"))?;
        }
        let login = Self { port: if is_usable { port } else { host::free_port()? }, password, open_at, machines };
        // Relative paths: the server runs in `folder`, whose name then needs no quoting.
        let mut config = json!({
            "listen": open_at.unwrap_or(login.address()),
            "authorization": {},
            "pid_file": PID_FILE,
            "jetstream": {"store_dir": ".", "sync_interval": "always", "max_file_store": max_file_store(folder)?},
            "log_file": "server.log",
            "logfile_size_limit": 8 << 20,
        });
        if open_at.is_some() {
            if !folder.join(IDENTITY).exists() {
                let made = rcgen::generate_simple_self_signed(["agent-reach".to_owned()])?;
                files::write_private(
                    &folder.join(IDENTITY),
                    (made.cert.pem() + &made.signing_key.serialize_pem()).as_bytes(),
                )?;
            }
            // Two seconds, the default, are too few for a far or busy machine.
            config["tls"] = json!({"cert_file": IDENTITY, "key_file": IDENTITY, "timeout": 10});
            config["authorization"]["timeout"] = 15.into();
        }
        login.write(folder, config)?;
        Ok(login)
    }

    /// Held from reading the login to writing it.
    pub(super) fn lock(folder: &Path) -> anyhow::Result<fs::File> {
        let path = folder.join("login.lock");
        let locked = fs::File::create(&path).and_then(|file| file.lock().map(|()| file));
        locked.with_context(|| format!("cannot lock {}", path.display()))
    }

    /// Stores the login, and the configuration with its users.
    pub(super) fn write(&self, folder: &Path, mut config: serde_json::Value) -> anyhow::Result<()> {
        let invited = self.machines.iter().filter_map(|(name, machine)| Some((&name[..], machine.password.as_ref()?)));
        let users = [(OWNER, &self.password)].into_iter().chain(invited);
        config["authorization"]["users"] =
            users.map(|(user, password)| json!({"user": user, "password": password})).collect();
        files::write_private(&folder.join("login.json"), &serde_json::to_vec(self)?)?;
        files::write_private(&folder.join(CONFIG), format!("{config:#}\n").as_bytes())
    }

    /// Where a process on this machine reaches the server.
    pub(super) fn address(&self) -> SocketAddr {
        self.open_at.map_or((Ipv4Addr::LOCALHOST, self.port).into(), host::reachable)
    }

    /// What a joined machine, or with the owner's name this one, needs to log in at `addresses`.
    pub(super) fn invitation(
        folder: &Path,
        (user, password): (&str, &Secret),
        addresses: Vec<String>,
        mesh: Option<MeshName>,
    ) -> anyhow::Result<Secret> {
        let path = folder.join(IDENTITY);
        let certificate = CertificateDer::from_pem_file(&path)
            .with_context(|| format!("cannot read the certificate in {}", path.display()))?;
        let server = Access { addresses, password: password.clone(), pin: pin_of(&certificate), mesh };
        Ok(Invitation { user: user.into(), server }.to_text())
    }

    pub(super) fn broker(&self, folder: &Path) -> anyhow::Result<Broker> {
        let (address, disk) = (self.address().to_string(), Some(folder.into()));
        Ok(match self.open_at {
            Some(_) => {
                let join = Self::invitation(folder, (OWNER, &self.password), vec![address], None)?;
                Broker { join: Some(join), disk, ..Default::default() }
            }
            None => {
                let (user, password) = (Some(OWNER.into()), Some(self.password.clone()));
                Broker { urls: Some(address.as_str().into()), user, password, disk, ..Default::default() }
            }
        })
    }
}

/// The free space, or more than the streams have reserved. Left to choose, a server before 2.12.5 goes by the free
/// space alone, and starts without the streams whose reservations no longer fit.
fn max_file_store(folder: &Path) -> anyhow::Result<u64> {
    let disk =
        rustix::fs::statvfs(folder).with_context(|| format!("cannot read the free space of {}", folder.display()))?;
    let streams = fs::read_dir(folder.join("jetstream/$G/streams")).into_iter().flatten().flatten();
    let reservation = |stream: fs::DirEntry| {
        let config: serde_json::Value = serde_json::from_slice(&fs::read(stream.path().join("meta.inf")).ok()?).ok()?;
        config["max_bytes"].as_u64()
    };
    let reserved: u64 = streams.filter_map(reservation).sum();
    Ok((disk.f_bavail * disk.f_frsize).max(reserved + reserved / 4).max(1))
}
