// The files that go with the next message: picked, pasted or dropped.

import { byId, html, icon, setText } from "./dom.js";
import { bytes } from "./format.js";

export class Attachments {
  #items = []; // each has a `file`, its `kind`, and the `url` that holds it
  #reading = Promise.resolve();
  #kinds = [];
  #maxBytes = 0;

  constructor() {
    const picker = byId("files");
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#add([...picker.files]);
      picker.value = "";
    });
    byId("draft").addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      if (files.length && !types.includes("text/plain")) this.#add([...files]); // a copied table is a picture too
    });
    const hasFiles = (event) => event.dataTransfer.types.includes("Files");
    addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
    addEventListener("drop", (event) => {
      if (!hasFiles(event)) return;
      event.preventDefault(); // the browser would leave the page for the file
      this.#add([...event.dataTransfer.files]);
    });
  }

  allow({ media, max_file_bytes: maxBytes }, { onlyOne }) {
    [this.#kinds, this.#maxBytes] = [media, maxBytes];
    byId("attach").hidden = !media.length;
    byId("files").accept = media.map((kind) => `${kind}/*`).join(",");
    byId("files").multiple = !onlyOne;
  }

  /** Those that are still being read too. */
  async all() {
    await this.#reading;
    return this.#items;
  }

  set(items) {
    this.#items = items;
    release(byId("attachments"));
    const rows = items.map((item) => {
      const remove = html("button", { type: "button", class: "icon", "aria-label": `Remove ${item.file.name}` });
      remove.append(icon("cross"));
      remove.addEventListener("click", () => {
        this.set(this.#items.filter((other) => other !== item));
        byId("draft").focus();
      });
      return html("li", {}, item.kind === "image" && preview(item), html("span", {}, item.file.name), remove);
    });
    byId("attachments").replaceChildren(...rows);
  }

  #add(files) {
    setText(byId("draft-problem"), "");
    for (const file of files) {
      this.#reading = this.#reading
        .then(() => this.#read(file))
        .then((item) => this.set(byId("files").multiple ? [...this.#items, item] : [item]))
        .catch((error) => setText(byId("draft-problem"), `${file.name} is not attached: ${error.message}`));
    }
  }

  /** The server knows a file by its content, so one of an unknown type is left for it to judge. */
  async #read(file) {
    if (!this.#kinds.length) throw new Error("this model takes only text");
    if (file.size > this.#maxBytes) throw new Error(`it is over the limit of ${bytes(this.#maxBytes)}`);
    const kind = this.#kinds.find((each) => file.type.startsWith(`${each}/`)) ?? this.#kinds[0];
    const url = await new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
    return { file, kind, url };
  }
}

export function preview({ file, kind }) {
  const src = URL.createObjectURL(file);
  if (kind === "image") return html("img", { src, alt: file.name });
  return html(kind, { src, controls: true, "aria-label": file.name });
}

/** Frees the files of the previews in a node that is about to be emptied. */
export function release(node) {
  for (const medium of node.querySelectorAll("[src]")) URL.revokeObjectURL(medium.src);
}
