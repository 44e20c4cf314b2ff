// Files that are dropped anywhere on the page. Unless some part takes them, the browser leaves the page to open them.

import { useLayoutEffect, useState } from "preact/hooks";

const EVENTS = ["dragover", "dragleave", "drop"] as const;

/**
 * Takes the drops that reach `target` untaken, so `document` comes before `window`. Says whether files are being
 * dragged over it.
 */
export function useFileDrop(target: Document | Window, onFiles: (files: File[]) => void): boolean {
  const [isDragging, setDragging] = useState(false);
  // A plain effect runs a frame late, and a drop in between would go to what was on show before.
  useLayoutEffect(() => {
    const onDrag = (event: Event) => {
      const { dataTransfer, defaultPrevented, type } = event as DragEvent;
      if (defaultPrevented || dataTransfer?.types.includes("Files") !== true) return;
      event.preventDefault();
      setDragging(type === "dragover");
      if (type === "drop") onFiles([...dataTransfer.files]);
    };
    for (const type of EVENTS) target.addEventListener(type, onDrag);
    return () => EVENTS.forEach((type) => target.removeEventListener(type, onDrag));
  }, [target, onFiles]);
  return isDragging;
}
