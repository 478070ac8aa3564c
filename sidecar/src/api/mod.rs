//! HTTP in: authenticate, parse, call inward, and render the result.

mod a2a;
mod agents;
mod calls;
mod dashboard;
mod events;
mod guard;
mod history;
mod jobs;
mod mcp;
mod order;
mod probes;
mod request;
mod response;
mod routes;
mod tasks;

use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::{rt::TokioIo, server::graceful::GracefulShutdown};
pub use routes::Surface;
use tokio::{net::TcpListener, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::{
    access::Tokens,
    bus::Bus,
    call::HTTP_BUFFER,
    delivery::Delivery,
    dispatch::Dispatcher,
    hosting::Hosting,
    jobs::Jobs,
    registry::Registry,
    routing::Router,
    tasks::Tasks,
    telemetry::{CallLog, Metrics},
};

pub struct Api {
    pub bus: Bus,
    pub tokens: Arc<Tokens>,
    pub registry: Arc<Registry>,
    pub hosting: Arc<Hosting>,
    pub delivery: Arc<Delivery>,
    pub tasks: Arc<Tasks>,
    pub jobs: Arc<Jobs>,
    pub dispatcher: Arc<Dispatcher>,
    pub router: Arc<Router>,
    pub metrics: Arc<Metrics>,
    pub log: Arc<CallLog>,
    pub passes: dashboard::Passes,
    pub require_token: bool,
    pub max_body: usize,
    /// Cancelled when no more requests are taken.
    pub closing: CancellationToken,
}

impl Api {
    /// Serves until `closing`, and then until the requests in progress are answered.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, surface: Surface) {
        let connections = GracefulShutdown::new();
        while let Some(accepted) = self.closing.run_until_cancelled(listener.accept()).await {
            let (socket, peer) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Most likely out of file descriptors, which trying again at once would not mend.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(50)).await;
                    continue;
                }
            };
            let _ = socket.set_nodelay(true);
            let (api, from_loopback) = (self.clone(), peer.ip().to_canonical().is_loopback());
            let service = service_fn(move |request| {
                let (api, request) = (api.clone(), request::Request::new(request, from_loopback));
                async move { Ok::<_, Infallible>(api.answer(request, surface).await) }
            });
            let connection = http1::Builder::new()
                .title_case_headers(true)
                .max_buf_size(HTTP_BUFFER)
                .serve_connection(TokioIo::new(socket), service);
            tokio::spawn(connections.watch(connection));
        }
        drop(listener);
        connections.shutdown().await;
    }
}
