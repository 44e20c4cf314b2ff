// The token lives in the URL's fragment, which a browser sends to no server or proxy.

import { useEffect, useState } from "preact/hooks";

const readToken = () => new URLSearchParams(location.hash.slice(1)).get("token") ?? "";

/** Puts a token in the URL. */
export function setToken(token: string): void {
  location.hash = new URLSearchParams({ token }).toString();
}

/** The token in the URL; empty if there is none. */
export function useToken(): string {
  const [token, remember] = useState(readToken);
  useEffect(() => {
    const onChange = () => remember(readToken());
    addEventListener("hashchange", onChange);
    return () => removeEventListener("hashchange", onChange);
  }, []);
  return token;
}
