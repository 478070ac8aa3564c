use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{mpsc, watch},
    task::{JoinHandle, JoinSet},
    time::{Instant, sleep_until},
};

/// One operation of the NATS protocol.
pub struct Operation {
    pub line: String,
    /// With the line break that ends it.
    pub payload: Vec<u8>,
    pub is_to_server: bool,
}

type Filter = Box<dyn FnMut(&mut Operation) -> bool + Send>;

#[derive(Default)]
struct Faults {
    /// Towards the client, and towards the server.
    is_stalled: watch::Sender<[bool; 2]>,
    delay: Mutex<Duration>,
    filter: Mutex<Option<Filter>>,
    breaks: watch::Sender<()>,
}

/// A way to a NATS server that can stall, delay, lose messages and break.
pub struct Link {
    port: u16,
    faults: Arc<Faults>,
    task: JoinHandle<()>,
}

impl Link {
    pub async fn to(server: u16) -> Self {
        let (listener, faults) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Faults>::default());
        let (port, shared) = (listener.local_addr().unwrap().port(), faults.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(shared.clone().carry(client, server));
            }
        });
        Self { port, faults, task }
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    pub fn stall(&self) {
        self.faults.is_stalled.send_replace([true; 2]);
    }

    /// What the client sends still arrives.
    pub fn stall_answers(&self) {
        self.faults.is_stalled.send_replace([true, false]);
    }

    pub fn delay(&self, delay: Duration) {
        *self.faults.delay.lock() = delay;
    }

    /// Only what `filter` returns true for gets through. It may change the bytes, but not their number.
    pub fn filter(&self, filter: impl FnMut(&mut Operation) -> bool + Send + 'static) {
        *self.faults.filter.lock() = Some(Box::new(filter));
    }

    /// Closes the connections, with all that is under way on them.
    pub fn break_off(&self) {
        self.faults.breaks.send_replace(());
    }

    pub fn mend(&self) {
        self.faults.is_stalled.send_replace([false; 2]);
        self.delay(Duration::ZERO);
        *self.faults.filter.lock() = None;
    }
}

impl Operation {
    /// Whether it carries frames from one sidecar to another.
    pub fn is_between_sidecars(&self) -> bool {
        self.subject().contains(".sidecar.") && !self.payload.is_empty()
    }

    pub fn subject(&self) -> &str {
        self.line.split(' ').nth(1).unwrap_or_default()
    }

    async fn read(from: &mut BufReader<OwnedReadHalf>, is_to_server: bool) -> io::Result<Self> {
        let (mut line, mut payload) = (String::new(), Vec::new());
        if from.read_line(&mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if ["PUB ", "HPUB ", "MSG ", "HMSG "].iter().any(|verb| line.starts_with(verb)) {
            payload.resize(line.split_whitespace().last().unwrap().parse::<usize>().unwrap() + 2, 0);
            from.read_exact(&mut payload).await?;
        }
        Ok(Self { line, payload, is_to_server })
    }
}

impl Faults {
    async fn carry(self: Arc<Self>, client: TcpStream, server: u16) -> io::Result<()> {
        let mut breaks = self.breaks.subscribe();
        let server = TcpStream::connect(("127.0.0.1", server)).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
        tokio::select! {
            biased;
            _ = breaks.changed() => Ok(()),
            ended = self.pass(from_client, to_server, true) => ended,
            ended = self.pass(from_server, to_client, false) => ended,
        }
    }

    async fn pass(&self, from: OwnedReadHalf, mut to: OwnedWriteHalf, is_to_server: bool) -> io::Result<()> {
        let (mut from, (under_way, mut arrivals)) = (BufReader::new(from), mpsc::channel(65_536));
        let reading = async move {
            while let Ok(mut operation) = Operation::read(&mut from, is_to_server).await {
                if self.filter.lock().as_mut().is_none_or(|filter| filter(&mut operation)) {
                    let due =
                        Some(*self.delay.lock()).filter(|delay| !delay.is_zero()).map(|delay| Instant::now() + delay);
                    let _ = under_way.send((due, operation)).await;
                }
            }
            drop(under_way);
            std::future::pending().await
        };
        let writing = async {
            while let Some((due, Operation { line, payload, .. })) = arrivals.recv().await {
                if let Some(due) = due {
                    sleep_until(due).await;
                }
                let _ = self.is_stalled.subscribe().wait_for(|stalled| !stalled[usize::from(is_to_server)]).await;
                to.write_all(&[line.as_bytes(), &payload].concat()).await?;
            }
            Ok(())
        };
        tokio::select! {
            never = reading => never,
            ended = writing => ended,
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}
