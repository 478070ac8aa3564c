//! Connections: accepting them, and letting go of those that only take up room.

use std::{
    convert::Infallible,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::{
    rt::TokioIo,
    server::graceful::{GracefulShutdown, Watcher},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{
    Api, Surface, Tls,
    request::{LONGEST_STALL, Peer, Request},
};
use crate::{
    call::{ANSWERS, Body, HTTP_BUFFER},
    host,
};

const MOST_CONNECTIONS: usize = 16_384;

/// A larger answer is written in pieces of this size.
const PIECE: usize = 256 * 1024;

impl Api {
    /// Serves until `closing`, and then until the requests in progress are answered.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, surface: Surface, tls: Option<Tls>) {
        // Each call may need a second file, towards its agent.
        let most = MOST_CONNECTIONS.min(host::open_file_limit() / 2);
        let (mut connections, closing) = (GracefulShutdown::new(), TaskTracker::new());
        while let Some(accepted) = self.closing.run_until_cancelled(listener.accept()).await {
            if connections.count() >= most {
                tracing::warn!("{most} connections are open: closing the idle ones, and the others after their answer");
                closing.spawn(std::mem::take(&mut connections).shutdown());
            }
            match accepted {
                Ok((socket, peer)) => {
                    let _ = socket.set_nodelay(true);
                    let peer = Peer { is_loopback: peer.ip().to_canonical().is_loopback(), uses_tls: tls.is_some() };
                    let (api, watcher) = (self.clone(), connections.watcher());
                    match tls.clone() {
                        None => tokio::spawn(api.converse(socket, peer, surface, watcher)),
                        Some(tls) => tokio::spawn(async move {
                            let handshake = api.closing.run_until_cancelled(timeout(LONGEST_STALL, tls.accept(socket)));
                            if let Some(Ok(Some(stream))) = handshake.await {
                                api.converse(stream, peer, surface, watcher).await;
                            }
                        }),
                    };
                }
                Err(error) => {
                    // Most likely out of file descriptors, which trying again at once would not mend.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
        drop(listener);
        closing.close();
        tokio::join!(connections.shutdown(), closing.wait());
    }

    async fn converse(
        self: Arc<Self>,
        socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: Peer,
        surface: Surface,
        watcher: Watcher,
    ) {
        let has_asked = Arc::new(AtomicBool::new(false));
        let (api, asks) = (self, has_asked.clone());
        let service = service_fn(move |request| {
            asks.store(true, Relaxed);
            let (api, request) = (api.clone(), Request::new(request, peer));
            async move { Ok::<_, Infallible>(api.answer(request, surface).await.map(in_pieces_if_large)) }
        });
        let connection = http1::Builder::new()
            .title_case_headers(true)
            .max_buf_size(HTTP_BUFFER)
            .serve_connection(TokioIo::new(socket), service);
        let connection = watcher.watch(connection);
        // hyper's own header timeout would also close idle connections, which can cross with a caller's next request.
        let never_asks = async move {
            sleep(LONGEST_STALL).await;
            if has_asked.load(Relaxed) {
                pending::<()>().await;
            }
        };
        tokio::select! {
            biased;
            _ = connection => {}
            () = never_asks => {}
        }
    }
}

/// Counts the answer until it is read, and drops it if its reader stalls. The pieces are copies, which pin no more.
fn in_pieces_if_large(body: Body) -> Body {
    let whole = match body {
        Body::Whole(whole) if whole.len() > PIECE => whole,
        other => return other,
    };
    let (length, room, (sender, mut receiver)) = (whole.len() as u64, ANSWERS.charge(whole.len()), mpsc::channel(1));
    tokio::spawn(async move {
        for piece in whole.chunks(PIECE) {
            if sender.send_timeout(Ok(Bytes::copy_from_slice(piece)), LONGEST_STALL).await.is_err() {
                break;
            }
        }
        drop(room);
    });
    Body::streamed(Some(length), stream::poll_fn(move |context| receiver.poll_recv(context)))
}
