//! The compose files, with stand-ins for their images that are made of this machine's programs.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::{image::*, support::*};

const REPORT: &str = "Sales: 3 values from 3 to 10, with a mean of 6.";

/// A compose project with a name and ports of its own. Everything in it is removed when it is dropped.
struct Stack {
    name: String,
    /// The start of a shell command.
    compose: String,
    gateway: Caller,
    prometheus: Caller,
    _images: [Image; 6],
}

impl Stack {
    async fn up(files: &str) -> Self {
        let nats = format!("{}=/usr/local/bin/nats-server", nats_program().display());
        let images = [
            Image::builder(),
            Image::of(PYTHON),
            Image::of(&nats),
            Image::of("/usr/bin/prometheus"),
            Image::unbuilt(),
            Image::unbuilt(),
        ];
        let [rust, python, nats, prometheus, reach, worker] = images.each_ref().map(|image| &image.0);
        let (name, ports) = (format!("reachtest{:x}", rand::random::<u32>()), [free_port(), free_port()]);
        let compose = format!(
            "cd {ROOT}/deploy; export RUST_IMAGE={rust} BASE_IMAGE={python} PYTHON_IMAGE={python} NATS_IMAGE={nats} PROMETHEUS_IMAGE={prometheus} \
             REACH_IMAGE={reach} WORKER_IMAGE={worker} GATEWAY_PORT={} PROMETHEUS_PORT={} COMPOSE_HTTP_TIMEOUT=200
             compose=docker-compose; ! docker compose version >/dev/null 2>&1 || compose='docker compose'; $compose -p {name} {files}",
            ports[0], ports[1]
        );
        let [gateway, prometheus] = ports.map(|port| Caller::at(&format!("127.0.0.1:{port}")));
        let mut stack = Self { name, compose, gateway, prometheus, _images: images };
        stack.run("up --build --detach").await;
        stack.gateway = stack.gateway.with_token(&stack.run("exec -T gateway reach token tester").await);
        stack
    }

    async fn run(&self, arguments: &str) -> String {
        in_background(format!("{} {arguments}", self.compose)).await
    }

    async fn container(&self, service: &str) -> String {
        self.run(&format!("ps -q {service}")).await
    }

    fn report(key: usize) -> Value {
        json!({"capability": "write_report", "payload": {"title": "Sales", "values": [3, 5, 10]}, "request_id": format!("key-{key}")})
    }

    async fn query(&self, expression: &str) -> f64 {
        let request = self.prometheus.request(http::Method::GET, "/api/v1/query").query(&[("query", expression)]);
        let answer = Caller::try_send(request).await.ok().filter(|answer| answer.status == 200);
        answer.and_then(|answer| answer.json()["data"]["result"][0]["value"][1].as_str()?.parse().ok()).unwrap_or(0.0)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        let logs = if std::thread::panicking() {
            format!("({} logs --no-color --tail 25 >&2);", self.compose)
        } else {
            String::new()
        };
        let removing = format!("{logs} {} down --volumes --timeout 0 2>/dev/null", self.compose);
        let said = std::process::Command::new("bash").args(["-c", &removing]).output().unwrap().stderr;
        eprint!("{}", String::from_utf8_lossy(&said));
    }
}

/// Does `work` with a rising number, four at a time, for as long as `event` takes. Returns what each gave.
async fn during<T>(event: impl Future<Output = ()>, work: impl AsyncFn(usize) -> T) -> Vec<T> {
    let is_over = AtomicBool::new(false);
    let lane = async |first: usize| {
        let mut results = Vec::new();
        while !is_over.load(SeqCst) {
            results.push(work(first + 4 * results.len()).await);
            sleep(seconds(0.05)).await;
        }
        results
    };
    let ending = async {
        sleep(seconds(1.0)).await;
        event.await;
        sleep(seconds(2.0)).await;
        is_over.store(true, SeqCst);
    };
    tokio::join!(ending, join_all((0..4).map(lane))).1.into_iter().flatten().collect()
}

#[tokio::test]
async fn from_up_to_a_call_a_job_and_a_scraped_metric_and_on_through_replaced_containers_and_a_restore() {
    let stack = Stack::up("").await;
    let first = r#"exec -T gateway reach call write_report '{"title": "Sales", "values": [3, 5, 10]}'"#;
    assert_mentions(&stack.run(first).await, REPORT);
    assert_eq!(stack.run("exec -T gateway reach job submit --follow -- id -u").await, "10001");
    let scraped =
        r#"sum(reach_calls_total{instance="report-writer-sidecar:9502", agent="statistician", outcome="ok"})"#;
    until("Prometheus has the nested call", async || stack.query(scraped).await == 1.0).await;
    Caller::at(&stack.gateway.url).get("/v1/agents").await.error(401, "token_required");
    let published = shell(&format!("docker ps --filter name={} --format '{{{{.Ports}}}}' | grep -- '->'", stack.name));
    assert!(
        published.lines().count() == 2 && published.lines().all(|ports| ports.starts_with("127.0.0.1:")),
        "{published}"
    );

    let before = (stack.container("report-writer").await, stack.container("report-writer-sidecar").await);
    let replacing = async {
        stack.run("up --detach --no-deps --force-recreate report-writer").await;
        stack.run("up --detach --no-deps --force-recreate report-writer-sidecar report-writer").await;
    };
    let answers = during(replacing, async |key| stack.gateway.route(Stack::report(key)).await).await;
    answers.iter().for_each(|answer| assert_eq!(answer.ok()["reply"]["report"], REPORT));
    assert!(
        answers.len() > 20
            && before.0 != stack.container("report-writer").await
            && before.1 != stack.container("report-writer-sidecar").await
    );

    stack.run("restart statistician-sidecar").await;
    stack.gateway.until_providers("describe_numbers", 1).await;

    let (workspace, store) = (Workspace::new(), "run --rm -T --no-deps --entrypoint sh nats -c");
    let backup = workspace.path("nats.tar");
    stack.run("stop nats").await;
    stack.run(&format!("{store} 'tar -C /data -cf - .' >{backup:?}")).await;
    stack.run(&format!("{store} 'rm -rf /data/* && tar -C /data -xf -' <{backup:?}")).await;
    stack.run("start nats").await;
    until("the gateway is back", async || stack.gateway.is_ready().await).await;
    assert_eq!(stack.gateway.route(Stack::report(0)).await.is(200).header("reach-replayed"), Some("true"));

    let password = stack.run("exec -T gateway cat /credentials/password").await;
    let [nats, reach] = [2, 4].map(|index| &stack._images[index].0);
    let refusals = [
        (
            format!("-v {ROOT}/deploy/nats.sh:/nats.sh -v {}_credentials:/credentials {nats} sh /nats.sh", stack.name),
            "no volume is mounted at /data",
        ),
        (
            format!("{reach} up --nats nats --nats-user reach --nats-password-file /credentials/password"),
            "cannot read /credentials/password",
        ),
        (
            format!(
                "--network {}_default {reach} up --nats nats --nats-user reach --nats-password x{password}",
                stack.name
            ),
            "check the credentials",
        ),
    ];
    for (arguments, cause) in refusals {
        let said = in_background(format!("! docker run --rm {arguments} 2>&1")).await;
        assert!(said.contains(cause) && !said.contains(&password), "{said}");
    }
    assert!(password.len() == 64 && !stack.run("logs --no-color").await.contains(&password));
}

#[tokio::test]
async fn no_task_is_lost_when_the_node_that_the_gateway_uses_is_cut_off_from_a_cluster() {
    let stack = Stack::up("-f compose.yaml -f compose.cluster.yaml").await;
    stack.gateway.route(Stack::report(usize::MAX)).await.ok();
    let address = shell(&format!(
        "docker inspect -f '{{{{range .NetworkSettings.Networks}}}}{{{{.IPAddress}}}}{{{{end}}}}' {}",
        stack.container("gateway").await
    ));
    let mut in_use = None;
    for node in ["nats", "nats-2", "nats-3"] {
        let clients = stack.run(&format!("exec -T {node} wget -q -O - http://127.0.0.1:8222/connz")).await;
        in_use = in_use.or(clients.contains(&format!("\"{address}\"")).then_some(node));
    }
    let (node, network) = (in_use.unwrap(), format!("{}_default", stack.name));
    let container = stack.container(node).await;

    // As any client does, it repeats a submission that the sidecar cannot vouch for.
    let submit = async |key| {
        let (call, started) = (
            with(
                Stack::report(key),
                json!({"mode": "async", "capability": "describe_numbers", "payload": {"values": [4, 6]}}),
            ),
            Instant::now(),
        );
        loop {
            let answer = stack.gateway.route(call.clone()).await;
            if answer.status == 202 {
                return answer.json()["task_id"].take();
            }
            assert!(answer.json()["retryable"] == true && started.elapsed() < seconds(90.0), "{}", answer.text());
            sleep(seconds(0.2)).await;
        }
    };
    let cutting = async {
        in_background(format!("docker network disconnect {network} {container}")).await;
        let while_cut = submit(usize::MAX - 1).await;
        until_settled(&stack.gateway, &while_cut).await;
        in_background(format!("docker network connect --alias {node} {network} {container}")).await;
    };
    let tasks = during(cutting, submit).await;
    assert!(tasks.len() > 20);
    for id in tasks {
        let task = until_settled(&stack.gateway, &id).await;
        assert_eq!(task["reply"]["figures"]["mean"], 5, "{task}");
    }
}

/// Through elections, in which a read can fail.
async fn until_settled(gateway: &Caller, id: &Value) -> Value {
    let started = Instant::now();
    loop {
        let task = gateway.get(&format!("/v1/tasks/{}?wait=5", id.as_str().unwrap())).await.json();
        if task["settled_at"].is_string() {
            return task;
        }
        assert!(started.elapsed() < seconds(90.0), "{task}");
        sleep(seconds(0.1)).await;
    }
}
