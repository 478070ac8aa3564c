//! Joining from another network namespace. Each machine is a container on a network of the test's own.

use crate::{image::*, support::*};

struct Machines {
    name: String,
    _image: Image,
}

impl Machines {
    fn start(names: &[&str]) -> Self {
        let programs = format!(
            "{}=/usr/local/bin/reach {}=/usr/local/bin/nats-server",
            env!("CARGO_BIN_EXE_reach"),
            nats_program().display()
        );
        let (image, name) = (Image::of(&programs), format!("reachtest{:x}", rand::random::<u32>()));
        shell(&format!("docker network create --internal {name}"));
        for machine in names {
            shell(&format!(
                "docker run -d --init --name {name}-{machine} --hostname {machine} --network {name} -e HOME=/tmp {} sleep 600",
                image.0
            ));
        }
        Self { name, _image: image }
    }

    async fn on(&self, machine: &str, script: &str) -> String {
        in_background(format!("docker exec {}-{machine} sh -ec '{script}'", self.name)).await
    }

    /// Starts a command there, which ends with its machine, and waits until it is ready.
    async fn serve(&self, machine: &str, command: &str) {
        let ready = "for _ in $(seq 300); do grep -q ready $log && exit; sleep 0.1; done; cat $log >&2; false";
        self.on(machine, &format!("log=$(mktemp); {command} >$log 2>&1 & echo $! >/tmp/pid; {ready}")).await;
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        let removing = format!("docker rm -f $(docker ps -aq --filter name={0}); docker network rm {0}", self.name);
        let _ = std::process::Command::new("sh").args(["-c", &removing]).output();
    }
}

#[tokio::test]
async fn a_server_joins_a_laptop_with_one_string_and_refuses_it_once_it_shows_another_certificate() {
    let machines = Machines::start(&["laptop", "server"]);
    let open = "reach up --nats-listen 0.0.0.0:4222";
    machines.serve("laptop", open).await;
    let join = machines.on("laptop", "reach invite").await;
    machines.serve("server", &format!("reach worker --join {join}")).await;
    machines.serve("server", &format!("REACH_JOIN={join} reach up")).await;
    assert_eq!(machines.on("laptop", "reach job submit --follow -- hostname").await, "server");
    let token = machines.on("server", &format!("reach token ann --join {join}")).await;
    assert_eq!(
        machines.on("laptop", &format!("reach job list --json --token {token}")).await,
        r#"{"jobs":[],"next_cursor":null}"#
    );

    let stop = "kill $(cat /tmp/pid); while kill -0 $(cat /tmp/pid) 2>/dev/null; do sleep 0.1; done";
    machines.on("laptop", stop).await;
    machines.serve("laptop", open).await;
    assert_eq!(machines.on("laptop", "reach job submit --follow -- hostname").await, "server");

    machines.on("laptop", stop).await;
    machines.serve("laptop", &format!("{open} --revoke-invitations")).await;
    until("the worker says why it is cut off", async || {
        machines.on("server", "cat /tmp/tmp.*").await.contains("cannot reconnect")
    })
    .await;
    let refusal = machines.on("server", &format!("! reach worker --join {join} 2>&1")).await;
    assert!(refusal.contains("another certificate") && !refusal.contains(&join[20..40]), "{refusal}");
}
