// Light or dark: the system's choice, until the reader makes one.

import { createContext } from "preact";
import { useEffect, useState } from "preact/hooks";

export type Theme = "light" | "dark";

const STORAGE_KEY = "bucketline-theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = (): Theme => (systemIsDark.matches ? "dark" : "light");

/** The theme on show. A canvas depends on it, so as to be drawn again in the new colours. */
export const ThemeContext = createContext({ theme: systemTheme(), toggle: () => {} });

/** A colour of the theme. A canvas knows no CSS variables, so each drawing looks them up. */
export function colour(name: string): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

/** A browser may forbid storage; a choice then lasts until the page is closed. */
function withStorage<T>(action: (storage: Storage) => T): T | null {
  try {
    return action(localStorage);
  } catch {
    return null;
  }
}

function apply(theme: Theme): Theme {
  document.documentElement.dataset.theme = theme;
  return theme;
}

function preferredTheme(): Theme {
  const stored = withStorage((storage) => storage.getItem(STORAGE_KEY));
  return stored === "light" || stored === "dark" ? stored : systemTheme();
}

/** The value for `ThemeContext`. Toggling back to the system's theme follows the system again. */
export function useThemeChoice() {
  const [theme, setTheme] = useState(() => apply(preferredTheme()));
  useEffect(() => {
    const follow = () => setTheme(apply(preferredTheme()));
    systemIsDark.addEventListener("change", follow);
    return () => systemIsDark.removeEventListener("change", follow);
  }, []);

  const toggle = () => {
    const next = theme === "dark" ? "light" : "dark";
    withStorage((storage) =>
      next === systemTheme() ? storage.removeItem(STORAGE_KEY) : storage.setItem(STORAGE_KEY, next),
    );
    setTheme(apply(next));
  };
  return { theme, toggle };
}
