use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{HeaderMap, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    net::TcpListener,
    task::{JoinHandle, JoinSet},
};

use super::{Value, free_port, seconds, sleep, until};

/// A request as the agent got it.
#[derive(Clone)]
pub struct Received {
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Received {
    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).unwrap_or_else(|| panic!("no {name} header")).to_str().unwrap()
    }

    pub fn json(&self) -> Value {
        if self.body.len() < 4096 { serde_json::from_slice(&self.body).unwrap_or_default() } else { Value::Null }
    }

    /// Returns the body, after `sleep` seconds and with `status` if it is JSON that has those fields.
    pub async fn echo(self) -> Response {
        let script = self.json();
        if let Some(pause) = script["sleep"].as_f64() {
            sleep(seconds(pause)).await;
        }
        let status = StatusCode::from_u16(script["status"].as_u64().unwrap_or(200) as u16).unwrap();
        let content_type = self.headers.get("content-type").map(|label| [("content-type", label.clone())]);
        (status, content_type, self.body).into_response()
    }
}

struct Behaviour {
    answer: Box<dyn Fn(Received) -> BoxFuture<'static, Response> + Send + Sync>,
    received: Mutex<Vec<Received>>,
    working: AtomicUsize,
    most_at_once: AtomicUsize,
}

/// An HTTP server that stands where a user's agent would, and remembers every POST.
pub struct Agent {
    pub port: u16,
    behaviour: Arc<Behaviour>,
    server: Option<JoinHandle<()>>,
}

impl Agent {
    pub async fn echo() -> Self {
        Self::start(Received::echo).await
    }

    pub async fn start<F>(answer: impl Fn(Received) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        let answer = Box::new(move |request| answer(request).map(IntoResponse::into_response).boxed());
        let behaviour = Behaviour { answer, received: Mutex::default(), working: 0.into(), most_at_once: 0.into() };
        let mut agent = Self { port: free_port(), behaviour: Arc::new(behaviour), server: None };
        agent.listen().await;
        agent
    }

    pub async fn listen(&mut self) {
        let mut listener = None;
        until("the agent's port is free", async || {
            listener = TcpListener::bind(("127.0.0.1", self.port)).await.ok();
            listener.is_some()
        })
        .await;
        let (listener, behaviour) = (listener.unwrap(), self.behaviour.clone());
        self.server = Some(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (socket, behaviour) = (listener.accept().await.unwrap().0, behaviour.clone());
                socket.set_nodelay(true).unwrap();
                let service = service_fn(move |request| behaviour.clone().serve(request));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        }));
    }

    /// Closes the port and every connection, as a crash would.
    pub async fn crash(&mut self) {
        if let Some(server) = self.server.take() {
            server.abort();
            let _ = server.await;
        }
        until("the agent's port is closed", async || {
            tokio::net::TcpStream::connect(("127.0.0.1", self.port)).await.is_err()
        })
        .await;
    }

    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}/msg", self.port)
    }

    pub fn received(&self) -> Vec<Received> {
        self.behaviour.received.lock().clone()
    }

    pub fn last(&self) -> Received {
        self.behaviour.received.lock().last().expect("the agent got no call").clone()
    }

    pub fn runs(&self) -> usize {
        self.behaviour.received.lock().len()
    }

    pub fn most_at_once(&self) -> usize {
        self.behaviour.most_at_once.load(SeqCst)
    }

    pub async fn until_runs(&self, count: usize) {
        until(&format!("the agent has had {count} calls"), async || self.runs() >= count).await;
    }

    /// Until every request has been answered, or closed by the sidecar.
    pub async fn until_idle(&self) {
        until("the agent is idle", async || self.behaviour.working.load(SeqCst) == 0).await;
    }
}

impl Behaviour {
    async fn serve(self: Arc<Self>, request: Request<Incoming>) -> hyper::Result<Response> {
        struct Working<'a>(&'a AtomicUsize);

        impl Drop for Working<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }

        let (head, body) = request.into_parts();
        let received =
            Received { path: head.uri.to_string(), headers: head.headers, body: body.collect().await?.to_bytes() };
        self.most_at_once.fetch_max(self.working.fetch_add(1, SeqCst) + 1, SeqCst);
        let _working = Working(&self.working);
        if head.method == "POST" {
            self.received.lock().push(received.clone());
        }
        Ok((self.answer)(received).await)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.server.iter().for_each(JoinHandle::abort);
    }
}
