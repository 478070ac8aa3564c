//! HTTP connections to one URL of an agent.

use std::{
    io,
    net::IpAddr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Body as _, Incoming},
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use reach_schemas::{Delivered, Error, ErrorCode, Result};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{Instant, sleep, timeout},
};
use tokio_rustls::TlsConnector;
use url::{Host, Position, Url};

use super::encoding;
use crate::{
    access::{EndpointPolicy, Provenance},
    call::{Body, HTTP_BUFFER},
};

const SECRET: HeaderName = HeaderName::from_static("reach-secret");
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A close that races a write cannot be told from a crash, so connections are retired before servers do it.
const LONGEST_IDLE: Duration = Duration::from_millis(900);

type Sender = SendRequest<Full<Bytes>>;

pub struct Endpoint {
    url: Url,
    target: Uri,
    host: HeaderValue,
    secret: Option<HeaderValue>,
    provenance: Provenance,
    policy: Arc<EndpointPolicy>,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    /// Oldest first.
    idle: Vec<(Sender, Instant)>,
    is_swept: bool,
}

/// Dropping it closes it, which is how an agent learns that its caller is gone.
pub struct Connection {
    sender: Sender,
    endpoint: Arc<Endpoint>,
}

impl Endpoint {
    pub fn new(
        url: Url,
        secret: Option<HeaderValue>,
        provenance: Provenance,
        policy: Arc<EndpointPolicy>,
    ) -> Result<Arc<Self>, http::Error> {
        let target = url[Position::BeforePath..Position::AfterQuery].parse()?;
        let host = url[Position::BeforeHost..Position::AfterPort].parse()?;
        Ok(Arc::new(Self { url, target, host, secret, provenance, policy, pool: Mutex::default() }))
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    pub fn port(&self) -> u16 {
        self.url.port_or_known_default().unwrap_or_default()
    }

    pub async fn addresses(&self) -> Result<io::Result<Vec<IpAddr>>> {
        self.policy.addresses(&self.url, self.provenance).await
    }

    /// A connection that is ready for a request. An error proves that nothing was sent.
    pub async fn connect(self: &Arc<Self>) -> Result<Connection> {
        let sender = match self.take_idle() {
            Some(sender) => sender,
            None => Box::pin(self.dial()).await?,
        };
        Ok(Connection { sender, endpoint: self.clone() })
    }

    fn take_idle(&self) -> Option<Sender> {
        let mut pool = self.pool.lock();
        std::iter::from_fn(|| pool.idle.pop())
            .find(|(sender, since)| sender.is_ready() && since.elapsed() < LONGEST_IDLE)
            .map(|(sender, _)| sender)
    }

    async fn dial(&self) -> Result<Sender> {
        let dialling = async {
            Ok(match self.addresses().await? {
                Ok(addresses) => self.open(addresses).await,
                Err(unresolved) => Err(unresolved),
            })
        };
        let opened: Result<_> =
            timeout(CONNECT_TIMEOUT, dialling).await.unwrap_or(Ok(Err(io::ErrorKind::TimedOut.into())));
        opened?.map_err(|cause| {
            ErrorCode::AgentUnreachable.because(format!("connecting to its endpoint failed ({cause})"))
        })
    }

    async fn open(&self, addresses: Vec<IpAddr>) -> io::Result<Sender> {
        let addresses: Vec<_> = addresses.into_iter().map(|address| (address, self.port()).into()).collect();
        let socket = TcpStream::connect::<&[_]>(&addresses).await?;
        socket.set_nodelay(true)?;
        if self.url.scheme() == "http" {
            return speak_http(socket).await;
        }
        let name = match self.url.host() {
            Some(Host::Ipv6(address)) => IpAddr::from(address).into(),
            _ => self.url.host_str().unwrap_or_default().to_owned().try_into().map_err(io::Error::other)?,
        };
        speak_http(TLS.connect(name, socket).await?).await
    }

    /// Closes idle connections as they age. It runs only while there are some.
    async fn sweep(self: Arc<Self>) {
        loop {
            sleep(LONGEST_IDLE).await;
            let mut pool = self.pool.lock();
            pool.idle.retain(|(_, since)| since.elapsed() < LONGEST_IDLE);
            pool.is_swept = !pool.idle.is_empty();
            if !pool.is_swept {
                return;
            }
        }
    }
}

static TLS: LazyLock<TlsConnector> = LazyLock::new(|| Arc::new(reach_client::tls::trusting_the_system()).into());

async fn speak_http(socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<Sender> {
    // Title case, for the servers and scripts that look headers up exactly as documented.
    let handshake =
        http1::Builder::new().title_case_headers(true).max_buf_size(HTTP_BUFFER).handshake(TokioIo::new(socket));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender)
}

impl Connection {
    pub async fn send(&mut self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        *request.uri_mut() = self.endpoint.target.clone();
        request.headers_mut().insert(header::HOST, self.endpoint.host.clone());
        request.headers_mut().extend(self.endpoint.secret.clone().map(|secret| (SECRET, secret)));
        let unsent = match self.try_send(request).await? {
            Ok(response) => return Ok(response),
            Err(unsent) => unsent,
        };
        // A server may close a connection that has waited for its call, as one does while NATS is slow.
        self.sender = Box::pin(self.endpoint.dial()).await?;
        let sent = self.try_send(unsent).await?;
        sent.map_err(|_| ErrorCode::AgentUnreachable.because("it closed the connection before the call was sent"))
    }

    /// Gives the request back if none of it was sent.
    async fn try_send(
        &mut self,
        request: Request<Full<Bytes>>,
    ) -> Result<Result<Response<Incoming>, Request<Full<Bytes>>>> {
        match self.sender.try_send_request(request).await {
            Ok(response) => Ok(Ok(response)),
            Err(mut failure) => match failure.take_message() {
                Some(unsent) => Ok(Err(unsent)),
                None => Err(connection_lost(failure.error(), Delivered::Unknown)),
            },
        }
    }

    /// An answer's body as it arrives, unpacked. At its end the connection is offered for reuse.
    pub fn into_body(self, headers: &HeaderMap, body: Incoming) -> Result<Body> {
        let length = body.size_hint().exact();
        let chunks = stream::try_unfold((body, self), |(mut body, connection)| async move {
            let frame = body.frame().await.transpose().map_err(|cause| connection_lost(&cause, Delivered::Yes))?;
            let Some(chunk) = frame.and_then(|frame| frame.into_data().ok()) else {
                connection.release();
                return Ok(None);
            };
            Ok(Some((chunk, (body, connection))))
        });
        match headers.get(header::CONTENT_ENCODING).filter(|_| length != Some(0)) {
            Some(name) => encoding::decode(name, chunks),
            None => Ok(Body::streamed(length, chunks)),
        }
    }

    /// Offers the connection for reuse. Its answer must have been read to the end.
    pub fn release(self) {
        let Self { sender, endpoint } = self;
        let mut pool = endpoint.pool.lock();
        pool.idle.push((sender, Instant::now()));
        if !std::mem::replace(&mut pool.is_swept, true) {
            tokio::spawn(endpoint.clone().sweep());
        }
    }
}

pub fn connection_lost(cause: &dyn std::fmt::Display, delivered: Delivered) -> Error {
    let message = format!(
        "The connection to the agent broke before its answer was complete ({cause}). \
         It may have crashed during the call; check before repeating the call."
    );
    ErrorCode::ConnectionLost.because(message).delivered(delivered)
}
