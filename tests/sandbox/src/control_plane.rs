//! etcd, kube-apiserver, kube-controller-manager and kube-scheduler, as an ordinary user on loopback.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::{Value, json};

use crate::{millis, seconds, tools};

/// Ends the servers and removes their files when its standard input closes, however the test process ends.
const WARDEN: &str = r#"while read -r pid; do pids="$pids $pid"; done; kill -9 $pids; sleep 1; rm -rf "$0""#;

/// They only turn on the rights that a queue and Consul need; agents get their settings from each scenario.
pub const CHART_VALUES: &[&str] =
    &["queueUrl=https://sqs.invalid/111122223333/lastcall", "consul.address=consul.invalid"];

const LEAN_API_SERVER: &str = "--enable-priority-and-fairness=false --max-requests-inflight=0 \
    --max-mutating-requests-inflight=0";
const LEAN_CONTROLLERS: &str = "deployment,replicaset,statefulset,daemonset,disruption,endpointslice,resourcequota,\
    garbagecollector,podgc,attachdetach,persistentvolume-binder";

pub struct ControlPlane {
    pub folder: PathBuf,
    pub port: u16,
    is_lean: bool,
    warden: Child,
    servers: Vec<Child>,
}

/// A port below the kernel's range for outgoing connections, so that none of those can take it first.
pub fn free_port() -> u16 {
    static TAKEN: Mutex<Vec<u16>> = Mutex::new(Vec::new());
    let mut taken = TAKEN.lock().unwrap();
    let is_free = |port: &u16| !taken.contains(port) && TcpListener::bind(("127.0.0.1", *port)).is_ok();
    let port = std::iter::repeat_with(|| fastrand::u16(12000..32000)).find(is_free).unwrap();
    taken.push(port);
    port
}

impl ControlPlane {
    /// With Kubernetes' defaults, which is what the benchmark measures.
    pub fn start() -> Arc<Self> {
        Self::empty(false).with_chart().with_controllers()
    }

    /// For tests: without what takes processor time and decides nothing in them, such as the controllers' Events.
    pub fn lean() -> Arc<Self> {
        Self::empty(true).with_chart().with_controllers()
    }

    /// For a scenario that installs the chart itself.
    pub fn without_chart() -> Arc<Self> {
        Self::empty(true).with_controllers()
    }

    /// With no controller, so that objects stay exactly as they are written.
    pub fn api_server_only() -> Arc<Self> {
        Arc::new(Self::empty(true).with_chart())
    }

    fn with_chart(self) -> Self {
        self.install_chart(CHART_VALUES);
        self
    }

    fn empty(is_lean: bool) -> Self {
        let folder = tempfile::Builder::new().prefix("lastcall-sandbox-").tempdir().unwrap().keep();
        let warden = Command::new("sh")
            .args(["-c", WARDEN])
            .arg(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut plane = Self { folder, port: free_port(), is_lean, warden, servers: Vec::new() };
        let token = format!("{:032x}", fastrand::u128(..));
        plane.write(
            "tokens.csv",
            format!(
                "{token},admin,admin,system:masters\n{token}-host,lastcall:node:own,own,lastcall:nodes\n\
                 {token}-controllers,controllers,controllers,controllers\n"
            ),
        );
        plane.write("admin.json", plane.kubeconfig(plane.port, &token, "default"));
        plane.start_api_server();
        plane
    }

    fn start_api_server(&mut self) {
        let (etcd, peer) = (format!("http://127.0.0.1:{}", free_port()), format!("http://127.0.0.1:{}", free_port()));
        self.spawn(
            "etcd",
            &format!(
                "--data-dir=etcd --unsafe-no-fsync --listen-client-urls={etcd} --advertise-client-urls={etcd} \
                 --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
            ),
        );
        let rules = [json!({"level": "Metadata", "userGroups": ["system:serviceaccounts"]})];
        let audit = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["ResponseStarted", "ResponseComplete"], "rules": rules});
        self.write("audit.json", audit.to_string());
        // The server makes its own certificate, whose key also signs the service accounts' tokens.
        self.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers={etcd} --secure-port={} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
                 --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens.csv --authorization-mode=RBAC \
                 --service-account-issuer=https://sandbox.invalid --service-account-key-file=apiserver.key \
                 --service-account-signing-key-file=apiserver.key --service-cluster-ip-range=10.96.0.0/16 \
                 --disable-admission-plugins=TaintNodesByCondition,ServiceAccount \
                 --audit-policy-file=audit.json --audit-log-path=audit.log --audit-log-maxsize=0 {}",
                self.port,
                if self.is_lean { LEAN_API_SERVER } else { "" }
            ),
        );
        let began = Instant::now();
        while !self.folder.join("apiserver.crt").exists()
            || !self.kubectl().args(["get", "--raw=/readyz"]).output().unwrap().status.success()
        {
            let log = || fs::read_to_string(self.folder.join("kube-apiserver.log")).unwrap_or_default();
            assert!(began.elapsed() < seconds(120), "the API server did not start:\n{}", log());
            std::thread::sleep(millis(750));
        }
    }

    fn with_controllers(mut self) -> Arc<Self> {
        let user = if self.is_lean { "controllers" } else { "admin" };
        if self.is_lean {
            self.apply(serde_saphyr::from_multiple(include_str!("controllers.yaml")).unwrap());
        }
        self.write("controllers.json", self.kubeconfig(self.port, &self.token_of(user), "default"));
        let common = "--leader-elect=false --secure-port=0";
        // No stand-in kubelet renews a Lease. The others write to each namespace, Node or policy, and nothing reads that.
        let all = "*,-nodelifecycle,-root-ca-cert-publisher,-ttl,-validatingadmissionpolicy-status-controller";
        let controllers = if self.is_lean { LEAN_CONTROLLERS } else { all };
        self.spawn(
            "kube-controller-manager",
            &format!(
                "{common} --kubeconfig=controllers.json --controllers={controllers} --kube-api-qps=1000 --kube-api-burst=2000"
            ),
        );
        // A pod's preferred node outweighs every other score, so that a scenario can place pods that may still move.
        let scheduler = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": "controllers.json", "qps": 1000, "burst": 2000},
            "percentageOfNodesToScore": 100,
            "profiles": [{"plugins": {"multiPoint": {"enabled": [{"name": "NodeAffinity", "weight": 100}]}}}],
        });
        self.write("scheduler.json", scheduler.to_string());
        self.spawn("kube-scheduler", &format!("{common} --config=scheduler.json"));
        Arc::new(self)
    }

    /// Applies the chart's RBAC and admission policies. The sandbox starts the agents and the gate itself.
    pub fn install_chart(&self, values: &[&str]) {
        let left_out = ["Namespace", "DaemonSet", "Deployment", "Service", "ValidatingWebhookConfiguration"];
        let mut items = vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "lastcall"}})];
        items.extend(
            Self::chart(values).into_iter().filter(|object| left_out.iter().all(|kind| object["kind"] != *kind)),
        );
        self.apply(items);
    }

    pub fn apply(&self, items: Vec<Value>) {
        self.write("applied.json", json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        tools::run(self.kubectl().args(["apply", "--server-side", "--force-conflicts", "--filename=applied.json"]));
    }

    pub fn chart(values: &[&str]) -> Vec<Value> {
        let mut helm = Command::new(tools::kubernetes("helm"));
        helm.env_clear()
            .args(["template", "lastcall", "--namespace=lastcall", "--kube-version=1.34.3"])
            .arg(tools::checkout().join("daemonset/chart"));
        let rendered = tools::run(helm.args(values.iter().map(|value| format!("--set={value}"))));
        serde_saphyr::from_multiple::<Value>(&rendered).unwrap().into_iter().filter(Value::is_object).collect()
    }

    fn spawn(&mut self, program: &str, arguments: &str) {
        let log = File::create(self.folder.join(format!("{program}.log"))).unwrap();
        let mut command = Command::new(tools::kubernetes(program));
        // Collecting garbage less often leaves more of a small machine to the agents.
        command.env_clear().env("GOGC", "600").current_dir(&self.folder).args(arguments.split_whitespace());
        if self.is_lean {
            command.env("GODEBUG", "gcshrinkstackoff=1,madvdontneed=0");
            // With one thread, none spins in search of work. The API server needs more to answer in time.
            command.envs((program != "kube-apiserver").then_some(("GOMAXPROCS", "1")));
        }
        let server = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn().unwrap();
        writeln!(self.warden.stdin.as_ref().unwrap(), "{}", server.id()).unwrap();
        self.servers.push(server);
    }

    fn write(&self, name: &str, text: String) {
        fs::write(self.folder.join(name), text).unwrap();
    }

    pub fn cpu_seconds(&self) -> f64 {
        self.servers.iter().map(|server| tools::cpu_seconds(server.id())).sum()
    }

    /// `admin`, or the host `lastcall:node:own`, who is what a client certificate of that name would be.
    pub fn token_of(&self, user: &str) -> String {
        let all = fs::read_to_string(self.folder.join("tokens.csv")).unwrap();
        all.lines().find_map(|line| line.split_once(&format!(",{user},"))).unwrap().0.to_owned()
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.folder.join("admin.json")
    }

    pub fn kubeconfig(&self, port: u16, token: &str, namespace: &str) -> String {
        let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.folder.join("apiserver.crt")});
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox", "namespace": namespace}}],
        })
        .to_string()
    }

    pub fn kubectl(&self) -> Command {
        let mut command = Command::new(tools::kubernetes("kubectl"));
        command
            .env_clear()
            .env("HOME", &self.folder)
            .env("KUBECONFIG", self.admin_kubeconfig())
            .current_dir(&self.folder);
        command
    }

    /// The requests of one node's agent so far, from the audit log, as `verb resource`.
    pub fn requests_of(&self, node: &str) -> Vec<String> {
        let (log, mark) = (File::open(self.folder.join("audit.log")).unwrap(), format!("node-name\":[\"{node}\"]"));
        let lines = BufReader::new(log).lines().map_while(Result::ok).filter(|line| line.contains(&mark));
        let describe = |entry: Value| {
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let resource = [text(&entry["objectRef"]["resource"]), text(&entry["objectRef"]["subresource"])].join("/");
            format!("{} {}", text(&entry["verb"]), resource.trim_end_matches('/'))
        };
        lines.filter_map(|line| serde_json::from_str(&line).ok()).map(describe).collect()
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        // The servers are reaped last, so that their ids are still theirs when the warden uses them.
        let _ = self.warden.wait();
        self.servers.iter_mut().for_each(|server| drop(server.wait()));
    }
}
