use tokio::{
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
};

use super::free_port;

/// Passes TCP on to a loopback port, so that one client can be cut off from it.
pub struct Relay {
    pub port: u16,
    target: u16,
    task: JoinHandle<()>,
}

impl Relay {
    pub async fn to(target: u16) -> Self {
        let port = free_port();
        Self { port, target, task: Self::listen(port, target).await }
    }

    async fn listen(port: u16, target: u16) -> JoinHandle<()> {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                connections.spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        })
    }

    pub async fn cut(&mut self) {
        self.task.abort();
        let _ = (&mut self.task).await;
    }

    pub async fn mend(&mut self) {
        self.task = Self::listen(self.port, self.target).await;
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}
