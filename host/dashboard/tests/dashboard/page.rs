//! The page's static files.

use crate::support::serve_one_model;

#[test]
fn the_page_and_the_files_that_it_names_need_no_token() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let mut index = client.send("GET", "/", None).unwrap();
    assert_eq!(index.headers()["content-type"], "text/html");
    let html = index.body_mut().read_to_string().unwrap();

    for (name, kind) in [("page.js", "text/javascript"), ("page.css", "text/css"), ("icon.svg", "image/svg+xml")] {
        assert!(html.contains(&format!("\"./{name}\"")), "{name} is not named by a relative URL in {html}");
        let file = client.send("GET", &format!("/{name}"), None).unwrap();
        assert_eq!(file.status(), 200);
        assert_eq!(file.headers()["content-type"], kind);
    }
}

#[test]
fn every_answer_carries_a_strict_content_security_policy() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for path in ["/", "/icon.svg", "/api/v1/models", "/missing"] {
        let response = client.send("GET", path, None).unwrap();
        let policy = response.headers()["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none';") && !policy.contains("unsafe"), "{path}: {policy}");
        assert_eq!(response.headers()["x-content-type-options"], "nosniff");
    }
}
