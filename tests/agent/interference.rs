//! Writes that are undone, a saved state that is removed, and a connection that dies without a word.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

use crate::support::*;

/// A mutating webhook that gives this world's pods their hash label back.
async fn put_labels_back(world: &World) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let tls = tls.with_no_client_auth().with_single_cert(vec![made.cert.der().clone()], key.into()).unwrap();
    let (acceptor, listener) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(tls)), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let url = format!("https://{}", listener.local_addr().unwrap());
    let review = async |request: http::Request<hyper::body::Incoming>| {
        let body = axum::body::to_bytes(axum::body::Body::new(request.into_body()), usize::MAX).await?;
        let asked = &serde_json::from_slice::<Value>(&body).unwrap()["request"];
        let patch =
            json!([{"op": "add", "path": "/metadata/labels", "value": asked["oldObject"]["metadata"]["labels"]}]);
        let response = json!({"uid": asked["uid"], "allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())});
        let answer = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
        Ok::<_, axum::Error>(
            http::Response::builder().header("content-type", "application/json").body(answer.to_string()).unwrap(),
        )
    };
    world.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let Ok(stream) = acceptor.accept(stream).await else { continue };
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(review)),
            );
        }
    });
    let webhook = json!({
        "name": "labels.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(made.cert.pem())},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": world.name}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["UPDATE"]}],
    });
    let configuration = json!({"metadata": {"name": world.name}, "webhooks": [webhook]});
    world
        .request("POST", "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", configuration)
        .await
        .unwrap();
    let path = format!("/api/v1/namespaces/{{ns}}/pods/{}?dryRun=All", world.pods("web")[0].name);
    until("the webhook is in force", async || {
        let patched = world.request("PATCH", &path, json!({"metadata": {"labels": {"probe": "1"}}})).await;
        patched.is_ok_and(|pod| pod["metadata"]["labels"]["probe"].is_null())
    })
    .await;
}

#[tokio::test]
async fn a_write_that_a_webhook_undoes_is_taken_as_refused() {
    let (world, node, _spare) = two_nodes().await;
    world.deploy([App::deployment("web", 2).on([&node]).grace(2)]).await;
    put_labels_back(&world).await;
    let agent = world.agent(&node, &["--drain-timeout=40s"]).await;
    world.scale_in(&node);
    world.completed(&node).await;
    assert!(!agent.lines("keeps undoing").is_empty() && world.pods_on(&node, "web").iter().all(|pod| pod.evicted));
    let patches = world.plane.requests_of(&node.node).iter().filter(|request| *request == "patch pods").count();
    assert!(patches < 70, "{patches} patches");
}

#[tokio::test]
async fn a_saved_state_that_is_removed_is_written_again_and_the_drain_can_be_undone() {
    let (world, node) = one_node().await;
    world.add(Balancer::application("web", 1).with(&node.id, 80));
    let _agent = world.agent(&node, &[]).await;
    world.request_drain(&node).await;
    world.drained(&node).await;
    for damage in [Value::Null, json!("{")] {
        world.patch_node(&node, json!({"metadata": {"annotations": {"lastcall/state": damage}}})).await;
        until("it is written again", async || {
            world.node(&node).await["metadata"]["annotations"]["lastcall/state"].to_string().contains("cordoned")
        })
        .await;
    }
    world
        .patch_node(&node, json!({"metadata": {"annotations": {"lastcall/state": null, "lastcall/drain": null}}}))
        .await;
    world.back_in_service(&node).await;
    assert!(world.balancer("web").is_registered(&node.id, 80));
}

/// Forwards to the API server, as a CONNECT proxy or as plain TCP. Each notification silences the open connections.
async fn silenceable(world: &World, is_proxy: bool, silence: Arc<Notify>) -> String {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), world.plane.port);
    let address = listener.local_addr().unwrap().to_string();
    world.spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let (mut near, silence) = (BufReader::new(near), silence.clone());
            tokio::spawn(async move {
                let mut head = String::new();
                while is_proxy && !head.ends_with("\r\n\r\n") && near.read_line(&mut head).await? > 0 {}
                if is_proxy {
                    let is_known = head.contains(&BASE64_STANDARD.encode("user:p@ss"));
                    near.write_all(if is_known { b"HTTP/1.1 200 OK\r\n\r\n" } else { b"HTTP/1.1 407 No\r\n\r\n" })
                        .await?;
                }
                let mut far = TcpStream::connect(("127.0.0.1", port)).await?;
                tokio::select! {
                    copied = tokio::io::copy_bidirectional(&mut near, &mut far) => copied,
                    () = silence.notified() => std::future::pending().await,
                }
            });
        }
    });
    address
}

#[tokio::test]
async fn a_dead_connection_is_noticed_with_a_server_name_and_through_a_proxy() {
    let scenario = async |(world, node): (World, Machine), is_proxy: bool| {
        let silence = Arc::new(Notify::new());
        let (address, mut command) =
            (silenceable(&world, is_proxy, silence.clone()).await, world.command(Some(&node)).await);
        edit_kubeconfig(&command, |config| match (&mut config["clusters"][0]["cluster"], is_proxy) {
            (cluster, true) => cluster["proxy-url"] = json!(format!("http://user:p%40ss@{address}")),
            (cluster, false) => {
                (cluster["server"], cluster["tls-server-name"]) =
                    (json!(format!("https://{address}")), json!("kubernetes.default.svc"))
            }
        });
        command.arg("run");
        let agent = Agent::spawn(command, &node.node).ready().await;
        agent.says("start-up is over").await;
        silence.notify_waiters();
        world.request_drain(&node).await;
        world.drained(&node).await;
    };
    let (direct, proxied) = (one_node().await, one_node().await);
    tokio::join!(scenario(direct, false), scenario(proxied, true));
}
