//! What sidecars and workers both are: a member of the mesh that can make calls and look after jobs.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use reach_schemas::MeshName;

use crate::{
    access::{EndpointPolicy, Tokens},
    bus::{Broker, Bus, BusError, StorageLimits, Switchboard, while_creating, while_starting},
    busy_poll::BusyPoll,
    data_dir::Home,
    delivery::Delivery,
    host,
    hosting::Hosting,
    jobs::Jobs,
    otlp,
    ranking::Ranking,
    registry::Registry,
    routing::Router,
    tasks::Tasks,
    telemetry::{CallLog, Metrics},
    trees::Trees,
    work::spawn_loop,
};

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub max_body: usize,
    pub busy_poll: Duration,
    pub storage: StorageLimits,
}

pub struct Node {
    pub bus: Bus,
    pub tokens: Arc<Tokens>,
    pub hosting: Arc<Hosting>,
    pub router: Arc<Router>,
    pub jobs: Arc<Jobs>,
}

impl Node {
    /// `home` is a sidecar's. A worker serves no agents, and has none.
    pub async fn join(
        broker: &Broker,
        mesh: MeshName,
        home: Option<&Home>,
        policy: EndpointPolicy,
        limits: Limits,
    ) -> anyhow::Result<Self> {
        host::raise_open_file_limit();
        otlp::start(if home.is_some() { "reach-sidecar" } else { "reach-worker" })?;
        let bus = broker.connect_with(mesh, limits.storage).await?;
        let opening = async {
            while_starting(|| bus.check_account()).await?;
            while_creating(|| bus.size_stores()).await?;
            let tokens = Arc::new(Tokens::open(&bus, home.map(|home| &home.operator_token)).await?);
            match while_creating(|| tokens.salt()).await {
                // What is stored must stay within reach.
                Ok(_) | Err(BusError::Full | BusError::DiskFull) => {}
                Err(error) => return Err(error.into()),
            }
            let (registry, trees) =
                tokio::try_join!(Registry::open(&bus, tokens.clone()), Trees::open(&bus, tokens.clone()))?;
            let registry = Arc::new(registry);
            anyhow::Ok((tokens, registry.clone(), Arc::new(trees), Ranking::open(&bus, registry).await?))
        };
        let (tokens, registry, trees, ranking) = opening.await.context("cannot open the mesh")?;
        spawn_loop("the clock", bus.clone().follow_clock());
        let (metrics, log) = (Arc::new(Metrics::new()?), CallLog::new(&bus));
        let switchboard = Switchboard::new(bus.clone());
        let hosting = Hosting::start(
            bus.clone(),
            registry.clone(),
            tokens.clone(),
            policy,
            switchboard.id(),
            home.map_or(0, Home::id),
        );
        let tasks = Tasks::new(&bus, tokens.clone(), metrics.clone(), log.clone());
        let delivery = Delivery::new(
            hosting.clone(),
            tasks.clone(),
            ranking.clone(),
            trees.clone(),
            metrics.clone(),
            log.clone(),
            limits.max_body,
        );
        let busy_poll = BusyPoll::new(limits.busy_poll);
        delivery.listen(&switchboard, busy_poll.clone()).await?;
        let jobs = Jobs::new(tasks.clone(), trees.clone(), metrics.clone(), log.clone());
        jobs.start_steward().await?;
        let router = Arc::new(Router {
            bus: bus.clone(),
            switchboard,
            waits: Default::default(),
            registry,
            delivery,
            metrics,
            tasks,
            ranking,
            trees,
            log,
            busy_poll,
        });
        Ok(Self { bus, tokens, hosting, router, jobs })
    }
}
