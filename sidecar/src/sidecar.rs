//! A whole sidecar: its parts put together, started and stopped in order.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use reach_schemas::{AgentId, EntryKind, Manifest, MeshName};
use tokio::{
    net::{TcpListener, TcpSocket},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    access::{EndpointPolicy, Principal, Provenance},
    api::{Api, Surface, Tls},
    bus::Broker,
    data_dir::{Announced, Announcement, DataDir, Home},
    dispatch::{Dispatcher, Retention},
    host,
    hosting::CommandAgent,
    node::{Limits, Node},
    secret::Secret,
    work::{spawn_loop, vital},
};

/// How long a stopping sidecar still refuses calls that were sent before its callers knew. Silence would leave
/// them unsure whether the call ran.
const LINGER: Duration = Duration::from_millis(150);

/// The most that a stopping sidecar waits for the broker, at each of its last steps.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);

/// How long the runs that a shutdown cuts off get to put their tasks back.
const HAND_BACK_TIME: Duration = Duration::from_secs(1);

pub struct Settings {
    pub mesh: MeshName,
    pub broker: Broker,
    pub policy: EndpointPolicy,
    pub require_token: bool,
    pub limits: Limits,
    pub retention: Retention,
}

/// Bound before anything else starts, so that a port in use fails at once.
pub struct Listeners {
    asked_for: SocketAddr,
    /// With TLS, a port on loopback for this machine's commands and agents, which need not know the certificate.
    plain: TcpListener,
    tls: Option<(TcpListener, Tls)>,
    monitoring: Option<TcpListener>,
}

impl Listeners {
    pub fn bind(api: SocketAddr, tls: Option<Tls>, monitoring: Option<SocketAddr>) -> anyhow::Result<Self> {
        let bind = |address: SocketAddr, flag| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            let listening = socket.bind(address).and_then(|()| socket.listen(4096));
            listening.with_context(|| format!("cannot listen on {address} (choose another address with {flag})"))
        };
        let monitoring = monitoring.map(|address| bind(address, "--metrics-listen")).transpose()?;
        let listener = bind(api, "--listen")?;
        let (plain, tls) = match tls {
            None => (listener, None),
            Some(tls) => (bind((Ipv4Addr::LOCALHOST, 0).into(), "--listen")?, Some((listener, tls))),
        };
        Ok(Self { asked_for: api, plain, tls, monitoring })
    }
}

pub struct Sidecar {
    /// Where a process on this machine reaches it.
    pub address: SocketAddr,
    api: Arc<Api>,
    broker: Broker,
    listeners: Option<Listeners>,
    servers: TaskTracker,
    announced: Option<Announced>,
    home: Home,
}

impl Sidecar {
    /// Joins the mesh. HTTP requests wait until [`Self::open`].
    pub async fn join(settings: Settings, listeners: Listeners, data_dir: &DataDir) -> anyhow::Result<Self> {
        let require_token = settings.require_token || !listeners.asked_for.ip().to_canonical().is_loopback();
        let address = host::reachable(listeners.plain.local_addr()?);
        let home = data_dir.home(&settings.mesh, listeners.asked_for)?;
        let max_body = settings.limits.max_body;
        let Node { bus, tokens, hosting, router, jobs } =
            Node::join(&settings.broker, settings.mesh, Some(&home), settings.policy, settings.limits).await?;
        hosting.take_back().await;
        let dispatcher = Dispatcher::start(router.clone(), hosting.clone()).await?;
        let cleaning = dispatcher.clone().remove_old_work(jobs.clone(), tokens.clone(), settings.retention);
        spawn_loop("the clean-up", cleaning);
        let api = Api {
            bus,
            tokens,
            registry: router.registry.clone(),
            hosting,
            delivery: router.delivery.clone(),
            tasks: router.tasks.clone(),
            jobs,
            dispatcher,
            metrics: router.metrics.clone(),
            log: router.log.clone(),
            router,
            closing: CancellationToken::new(),
            passes: Default::default(),
            require_token,
            max_body,
        };
        Ok(Self {
            address,
            api: Arc::new(api),
            broker: settings.broker,
            listeners: Some(listeners),
            servers: TaskTracker::new(),
            announced: None,
            home,
        })
    }

    /// Starts answering HTTP, and lets the other commands of this user find it.
    pub fn open(&mut self, data_dir: &DataDir, is_shared: bool) -> anyhow::Result<()> {
        let Listeners { plain, tls, monitoring, .. } = self.listeners.take().context("the sidecar is open already")?;
        let tls_address = tls.as_ref().map(|(listener, _)| listener.local_addr()).transpose()?.map(host::reachable);
        self.announced = Some(data_dir.announce(&Announcement {
            address: self.address,
            tls_address,
            loopback_id: host::loopback_id(),
            mesh: self.api.bus.mesh().clone(),
            is_shared,
            operator_token: self.home.operator_token.clone(),
            broker: self.broker.clone().with_absolute_paths()?,
        })?);
        let servers = [
            monitoring.map(|listener| (listener, Surface::Monitoring, None)),
            tls.map(|(listener, tls)| (listener, Surface::Everything, Some(tls))),
            Some((plain, Surface::Everything, None)),
        ];
        for (listener, surface, tls) in servers.into_iter().flatten() {
            self.servers.spawn(vital("the HTTP server", self.api.clone().serve(listener, surface, tls)));
        }
        let url = tls_address.map_or(self.url(), |address| format!("https://{address}"));
        let local_url = tls_address.map(|_| self.url());
        tracing::info!(url, local_url, mesh = %self.api.bus.mesh(), nats = self.api.bus.server_version(), "ready");
        Ok(())
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Serves the agent of a manifest from the command line, and renews its lease while it answers.
    pub async fn host(&self, manifest: Manifest, command: Option<Arc<CommandAgent>>) -> reach_schemas::Result<()> {
        let registered = self.api.hosting.register(manifest, &Principal::Operator, Provenance::File, command).await?;
        self.api.log_event(EntryKind::Register, &Principal::Operator, Some(&registered.agent_id), None);
        Ok(())
    }

    pub async fn complete_from_card(&self, document: serde_json::Value) -> reach_schemas::Result<serde_json::Value> {
        self.api.hosting.complete_from_card(document, Provenance::File).await
    }

    pub async fn retire(&self, agent: &AgentId) -> reach_schemas::Result<()> {
        self.api.hosting.leave(agent, None, &Principal::Operator).await?;
        self.api.log_event(EntryKind::Leave, &Principal::Operator, Some(agent), None);
        Ok(())
    }

    /// The one that was registered last, even if its lease has ended.
    pub fn last_manifest_of(&self, agent: &AgentId) -> Option<Manifest> {
        let directory = self.api.registry.directory();
        let verified = directory.instances_of(agent).iter().filter(|instance| instance.lease.is_verified());
        verified.max_by_key(|instance| instance.revision).map(|instance| instance.manifest().clone())
    }

    /// Among the instances whose sidecars answer.
    pub async fn find_live(&self, wanted: impl Fn(&Manifest) -> bool) -> Option<AgentId> {
        let registry = &self.api.registry;
        let is_wanted =
            |each: &&Arc<crate::registry::Instance>| each.is_live(registry.now()) && wanted(each.manifest());
        let instances: Vec<_> = registry.directory().agents().flatten().filter(is_wanted).cloned().collect();
        for instance in instances {
            if self.api.router.check_on(std::slice::from_ref(&instance)).await {
                return Some(instance.agent().clone());
            }
        }
        None
    }

    /// The agent's token from `folder`. A new one is put there if that is missing or no longer valid.
    pub async fn token_in(&self, folder: &Path, agent: &AgentId) -> anyhow::Result<Secret> {
        let (token, is_new) = self.api.tokens.kept_in(folder, agent).await?;
        if is_new {
            self.api.log_event(EntryKind::IssueToken, &Principal::Operator, Some(agent), None);
        }
        Ok(token)
    }

    /// Leaves discovery, finishes the calls in flight and stops. `give_up` ends the waiting early.
    pub async fn shut_down(mut self, give_up: impl Future<Output = ()>) {
        tracing::info!(in_flight = self.api.metrics.deliveries_in_flight.get(), "shutting down");
        self.announced = None;
        let Api { hosting, delivery, router, .. } = &*self.api;
        let finishing = async {
            let _ = timeout(FAREWELL_TIMEOUT, hosting.start_draining()).await;
            // HTTP stays open for now: the calls being served may make calls of their own.
            delivery.until_idle().await;
            self.api.closing.cancel();
            self.servers.close();
            self.servers.wait().await;
            delivery.until_idle().await;
        };
        tokio::select! {
            () = finishing => {}
            () = give_up => {
                tracing::warn!("stopping with calls unfinished; handing tasks back");
                delivery.hand_back();
                let _ = timeout(HAND_BACK_TIME, delivery.until_idle()).await;
            }
        }
        if timeout(FAREWELL_TIMEOUT, hosting.finish_draining()).await.unwrap_or(true) {
            sleep(LINGER).await;
        }
        let _ = timeout(FAREWELL_TIMEOUT, router.flush()).await;
    }
}
