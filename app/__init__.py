"""HTTP and text. Nothing here touches a tensor while serving."""
