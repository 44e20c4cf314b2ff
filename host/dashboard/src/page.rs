//! The page's static files, embedded in the library.

use axum::http::{Method, Uri, header};
use axum::response::{IntoResponse, Response};

use crate::refusal::Refusal;

#[derive(rust_embed::Embed)]
#[folder = "../../web-ui/dist"]
struct Files;

/// Answers every path that no route has. It needs no token, as the files hold nothing of the job's.
pub(crate) async fn serve(method: Method, uri: Uri) -> Response {
    let name = match uri.path().trim_start_matches('/') {
        "" => "index.html",
        name => name,
    };
    match Files::get(name) {
        None => Refusal::NoSuchPath(uri.path().to_owned()).into_response(),
        Some(file) if matches!(method, Method::GET | Method::HEAD) => {
            ([(header::CONTENT_TYPE, file.metadata.mimetype())], file.data).into_response()
        }
        Some(_) => ([(header::ALLOW, "GET,HEAD")], Refusal::WrongMethod(method)).into_response(),
    }
}
